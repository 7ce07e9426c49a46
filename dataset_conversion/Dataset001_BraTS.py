"""Convert BraTS downloads to an nnU-Net dataset in $nnUNet_raw.

    python dataset_conversion/Dataset001_BraTS.py MICCAI_BraTS2020_TrainingData [MORE_FOLDERS...]

To change the ID or the labels, edit the call below or use `mmsca convert`.
"""

import sys
from pathlib import Path

from nnunet_mmmsca.brats.convert import convert
from nnunet_mmmsca.errors import MMSCAError

if __name__ == "__main__":
    sources = [Path(argument) for argument in sys.argv[1:]]
    if not sources or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    try:
        print(convert(sources, dataset_id=1, labels="regions", name="BraTS"))
    except MMSCAError as error:
        sys.exit(str(error))
