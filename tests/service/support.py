from pathlib import Path

from transformers import AutoModelForCausalLM

from dedup.blend.calibration import store_scale
from gpu.model.identity import model_fingerprint
from tests.gpu.support import SCALE


def calibrate(model_folder, file):
    """Without measuring anything."""
    store_scale(Path(file), model_fingerprint(AutoModelForCausalLM.from_pretrained(model_folder)), SCALE)
