# Piano performances, for a CPU. Set data.path to a folder of MIDI files. Needs the `midi` extra.
extends: jsb
task: midi
