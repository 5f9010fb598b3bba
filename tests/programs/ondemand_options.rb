# ondemand_options.rb APP_FOLDER [FIELD=VALUE ...]: prints, as JSON, the options that Open OnDemand gives sbatch.
#
# It follows the dashboard's BatchConnect::App#submit_opts, and ood_core's Slurm adapter: the form's values are strings,
# and the methods of an OpenStruct in which the template is rendered.
require "erb"
require "json"
require "ostruct"
require "yaml"

folder, *typed = ARGV
form = YAML.safe_load(File.read(File.join(folder, "form.yml")))
values = form.fetch("form").to_h do |name|
  attribute = form.fetch("attributes").fetch(name)
  [name, (attribute.is_a?(Hash) ? attribute["value"] : attribute).to_s]
end
values.update(typed.to_h { |pair| pair.split("=", 2) })

template = ERB.new(File.read(File.join(folder, "submit.yml.erb")), trim_mode: "-")
script = YAML.safe_load(template.result(OpenStruct.new(values).instance_eval { binding })).fetch("script")
unknown = script.keys - %w[rerunnable native]
abort "this stand-in does not know #{unknown.join(', ')}" unless unknown.empty?

options = [script.fetch("rerunnable") ? "--requeue" : "--no-requeue"]
options += ["-J", "ondemand/sys/dashboard/sys/notebook", "-t", format("%02d:00:00", values.fetch("bc_num_hours").to_i)]
puts JSON.generate(options + ["--export", "NONE"] + script.fetch("native"))
