"""The exported C guard's size on a Cortex-M4, for the keyword model. It needs arm-none-eabi-gcc."""

import subprocess
import tempfile
from pathlib import Path

from common import DATA

from bitflip.api.firmware import export_guard

MODEL = DATA / "mlperf-tiny" / "kws_ref_model.tflite"
FLAGS = "-std=c99 -Wall -Wextra -pedantic -Werror -Os -mcpu=cortex-m4 -mthumb -ffreestanding"

with tempfile.TemporaryDirectory() as folder:
    _, source = export_guard(MODEL, Path(folder))
    build = ["arm-none-eabi-gcc", *FLAGS.split(), "-fdata-sections", "-fstack-usage", "-c", source]
    subprocess.run(build, cwd=folder, check=True)
    print(f"For the {MODEL.stat().st_size:,} bytes of {MODEL.name}:", flush=True)
    subprocess.run(["arm-none-eabi-size", "-A", source.with_suffix(".o")], check=True)
    print(source.with_suffix(".su").read_text())
