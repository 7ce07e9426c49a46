#!/usr/bin/env bash
# Times each mmsca command on a small and a large input: results/time_commands.sh DATA NEW_FOLDER
# DATA holds brats-1mm, brats-2mm and scoring. It needs GNU time, whose memory is that of the largest process.
set -euo pipefail
data=$(realpath "$1")
mkdir "$2"
cd "$2"

timed() {
    command time --append --output times.txt --format "%e s, %U + %S core-s, %M KiB: %C" mmsca "$@" >>output.txt 2>&1
    tail --lines 1 times.txt
}

# repeat FOLDER COUNT NAME_FORMAT NAME_LENGTH PREFIX...: copies the cases under COUNT new names.
# Each copy ends in its own number of zeros, which gzip ignores, so that no stored score is found for it.
repeat() {
    local folder=$1 count=$2 format=$3 length=$4 cases=("${@:5}") name file base
    mkdir "$folder"
    for ((number = 0; number < count; number++)); do
        printf -v name "$format" $((number + 1))
        for file in "${cases[number % ${#cases[@]}]}"*; do
            base=${file##*/}
            { cat "$file" && head --bytes $number /dev/zero; } >"$folder/$name${base:length}"
        done
    done
}

models() { echo "$1"/nnUNet_results/*/${2:-*}Trainer__*; }

timed --help
timed doctor
timed study --demo -f 0 1 -o demo
timed study "$data/brats-1mm" --preset small --epochs 1 -f 0 -o full-size
timed study "$data/brats-2mm" --preset tiny -tr MMSCATrainer -o many
timed study --demo -f 0 1 -o demo
timed study "$data/brats-2mm" --preset tiny -tr MMSCATrainer -o many
for study in demo many; do
    timed status $study
    timed compare $(models $study) -o $study-report
    timed postprocess $(models $study MMSCA)
done

phantoms=(demo/phantoms/*/)
timed predict "${phantoms[0]}" -m $(models demo MMSCA) -o one-mask
timed predict "$data/brats-1mm" -m $(models full-size MMSCA) --disable_tta -o masks
timed adapt "${phantoms[@]:0:3}" -m $(models demo MMSCA) -f 0 --epochs 1 -o adapted-3
timed adapt "$data/brats-2mm" -m $(models demo MMSCA) -f 0 --epochs 1 -o adapted-66

export nnUNet_raw=demo/nnUNet_raw nnUNet_preprocessed=demo/nnUNet_preprocessed nnUNet_results=demo/nnUNet_results
timed configure -d 1 --epochs 5
timed pretrain demo/phantoms -d 1 -c 3d_fullres_tiny -f 0 --epochs 1 -o phantoms.pth
timed pretrain "$data/brats-2mm" -d 1 -c 3d_fullres_tiny --epochs 1 -o real.pth

prefixes() { for folder in "$@"; do echo "$folder/${folder##*/}"; done; }
repeat 40-cases 40 BraTS20_Training_%03d 20 $(prefixes "$data"/brats-1mm/brats2020/BraTS*)
repeat 1251-cases 1251 BraTS-SSA-%05d-000 19 $(prefixes "$data"/brats-2mm/brats2023-ssa/BraTS*)
timed convert "$data/brats-1mm" -d 2
timed convert 40-cases -d 3
timed convert 1251-cases -d 4

for count in 9 369; do
    for side in reference prediction; do
        repeat $side-$count $count BraTS20_Training_%03d 20 "$data"/scoring/$side/BraTS20_Training_00{1..9}
    done
    timed evaluate reference-$count prediction-$count -o scores-$count.csv
done
