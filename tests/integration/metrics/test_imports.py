import subprocess
import sys


def test_grading_import_defers_store_and_meteor():
    script = "import sys, vidray.metrics.grading; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "vidray.metrics.captions" in module_names
    assert {"vidray.store", "vidray.metrics.meteor"}.isdisjoint(module_names)
