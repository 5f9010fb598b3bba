"""What the PyTorch, Lightning and Trainer adapters share.

These modules run inside the user's Python, which may be 3.8. `startup` and the modules that it imports load before the
program does, so they use only the standard library.

1. `startup` repeats the first run's seeds, `clock_names` its names, and `folder_answers` what it found in its
folders. They replace a few functions of `os` and `time` until the loop begins. `job/_inputs` gives it the first run's
files, and `written_files` sets aside those that it is about to overwrite.

2. Just before the first batch, `walk` follows all objects that the program can reach and gives each a path, such as
`scheduler.optimizer.param_groups[0]`. `bulk` watches a large container by checksums, `hidden` reads state in C, and
`obstacles` finds what no checkpoint can hold. Together they make the `snapshot`.

3. A checkpoint holds only what has changed since that snapshot, by path. If a change cannot be pickled, or `hazards`
finds something that a second start would do differently, the job is pinned.

4. A resumed run takes its own snapshot at the same place. `loaders` replays the epoch up to the saved batch, the
saved changes are applied to the run's own objects, and the files are put back. If the run still differs from the
first, `training` stops it.

`torch_loop`, `lightning_fit` and `trainer_train` each supply the place for the snapshot and the places where it is
safe to save. `work_list` is `torch_loop` over a list, and `pytorch` lets all of these run where PyTorch is absent.
"""
