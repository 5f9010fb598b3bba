#!/bin/bash
bash experiment.bash baseline
echo "all done" >> status.txt
