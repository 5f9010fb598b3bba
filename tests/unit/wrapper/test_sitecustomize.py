import sys


def test_a_sites_own_sitecustomize_still_runs_under_the_wrapper(stage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("SITE = 'ours'\n")
    stage.environment["PYTHONPATH"] = str(folder)
    program = "import sys; print(sys.modules['sitecustomize'].SITE, 'slurm_miso.job._resume.automatic' in sys.modules)"
    assert stage.run("--", sys.executable, "-c", program, text=True).stdout == "ours True\n"
