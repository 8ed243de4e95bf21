"""One thin KFP component per step. Slow imports are in the bodies, since compiling needs none."""
