"""The commands that measure a finished run, on the stand-in."""

import ft
from tests.gpu.stand_in import stand_in
from tests.shipping import command
from tests.support import Run, method_blocks


def test_the_exports_check_and_the_audit_run_on_the_card(tiny):
    Run(tiny(), **method_blocks("dpo"), model={"dtype": "bfloat16"}, engine={"device": "auto"})
    with stand_in():
        assert "of the adapter's effect" in " ".join(command("export", "run", "--dtype", "bfloat16").stdout.split())
        assert len(ft.audit("run")) == 10
