-- Counts the wrapped programs of a batch script. A job gets less than the default memory only if they are all that can
-- use its GPU, since nothing measures the script's other commands. Any command that is not understood makes the count 0.

local function set_of(words)
    local set = {}
    for word in words:gmatch("%S+") do set[word] = true end
    return set
end

local WITHOUT_GPU = set_of([==[
    : [ [[ basename cat cd cp date deactivate dirname done echo exit export fi head hostname ln ls mkdir ml module mv
    nvidia-smi printenv printf pwd rm rsync sed set sleep tail tar tee test touch true ulimit umask unset which
]==])
local ENVIRONMENT_TOOLS = set_of("conda mamba micromamba")
local PREFIXES = set_of("! do elif else exec if then time")
local LOOPS = set_of("for until while")
local SHELLS = set_of("bash dash ksh make sh zsh")

-- The script's simple commands, each as a list of words. Quotes are not followed, which can only find too many.
local function commands_of(script)
    local text = script:gsub("\n%s*#[^\n]*", ""):gsub("\\\r?\n", " "):gsub("[<>]&", ">"):gsub("&>", ">")
    local commands = {}
    for command in text:gsub("^#![^\n]*", ""):gmatch("[^\n;&|(`]+") do
        local words = {}
        for word in command:gsub("[\"')]", ""):gmatch("%S+") do
            local is_prefix = #words == 0 and (PREFIXES[word] or word:find("^[%a_][%w_]*="))
            if not is_prefix then words[#words + 1] = word end
        end
        if #words > 0 then commands[#commands + 1] = words end
    end
    return commands
end

-- Whether the command runs the wrapper, directly or through srun, on something other than a further script.
local function is_wrapped_program(words)
    local is_wrapped = false
    for position, word in ipairs(words) do
        local name = word:match("[^/]*$")
        if SHELLS[name] or name:find("%.sh$") then return false end
        is_wrapped = is_wrapped or (name == "slurm-miso" and words[position + 1] == "run")
    end
    return is_wrapped and (words[1] == "srun" or words[1]:find("slurm%-miso$") ~= nil)
end

local function leaves_gpu_alone(words)
    local is_once = words[1]:find("slurm%-miso$") and words[2] == "once"
    if is_once then return WITHOUT_GPU[words[3] == "--" and words[4] or words[3] or ""] end
    return WITHOUT_GPU[words[1]] or (ENVIRONMENT_TOOLS[words[1]] and words[2] ~= "run")
end

-- Before the first program, the wrapper's own test of the script covers a sourced file and `eval "$(conda ...)"`.
local function sets_up(words)
    return words[1] == "source" or words[1] == "." or (words[1] == "eval" and words[2] == "$")
end

local function count(script)
    local programs, has_loop = 0, false
    for _, words in ipairs(commands_of(script)) do
        if is_wrapped_program(words) then
            programs = programs + (has_loop and 2 or 1)
        elseif LOOPS[words[1]] then
            has_loop = true
        elseif not (leaves_gpu_alone(words) or (programs == 0 and sets_up(words))) then
            return 0
        end
    end
    return programs
end

return { count = count }
