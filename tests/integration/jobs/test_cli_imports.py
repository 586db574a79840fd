import subprocess
import sys


def test_cli_module_imports_neither_torch_nor_pyarrow():
    code = "import sys, vidray_jobs.cli; sys.exit(bool({'torch', 'pyarrow'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
