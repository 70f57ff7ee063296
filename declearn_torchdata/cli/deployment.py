"""The work of the export command."""

import logging
from pathlib import Path

from ..errors import OptionError
from ..study.run_folder import load_model
from ..study.scoring import NO_MODEL
from .output import check_output, writing


def export_onnx(run: Path, out: Path) -> None:
    try:
        # torch would import these two only once it is under way.
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401

        from ..study.onnx_export.model import onnx_model
    except ImportError as error:
        raise OptionError(
            f'--onnx needs {error.name}: run pip install ".[onnx]" in the checkout.'
        ) from None
    check_output(out)
    study, module = load_model(run)
    if module is None:
        raise OptionError(NO_MODEL)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages that it lacks
    content = onnx_model(study, module).SerializeToString()
    with writing(out) as file:
        file.buffer.write(content)
