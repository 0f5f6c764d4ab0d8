"""Importing torch's internal test helpers changes its global settings, so they run in a subprocess."""

from tests.pytorch.processes import run_python


def test_layers_pass_torch_module_db_samples_and_error_cases():
    run_python("""
        from tests.pytorch import module_db
        for name in "RNN", "GRU", "LSTM":
            module_db.check_samples(name)
            module_db.check_errors(name)
    """)
