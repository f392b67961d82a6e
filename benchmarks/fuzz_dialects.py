"""Fuzz the schema dialects with atheris, against the rules in tests/support_dialects.py.

pip install atheris
python benchmarks/fuzz_dialects.py -max_total_time=120
"""

import sys
from pathlib import Path

import atheris


def main():
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
    with atheris.instrument_imports(include=["ciel_models", "support_dialects"]):
        from support_dialects import check_bytes
    atheris.Setup([*sys.argv, "-max_len=400", "-len_control=0"], check_bytes)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
