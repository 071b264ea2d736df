"""Builds the wheel for the target that SOC_VERSION names. The work is in build_support/."""

import shutil
import sys
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.build import build

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support import OLDEST_TORCH, ROOT, VERSION, native, say, stage
from build_support.cann import find_torch_npu
from build_support.target import select_target
from build_support.toolchain import Toolchain


def wheel_options() -> dict[str, object]:
    target = select_target()
    toolchain = Toolchain.inspect() if target.native else None
    if toolchain and target.is_chip:
        find_torch_npu(toolchain.torch_minor)

    class BuildNative(Command):  # type: ignore[misc]
        user_options: tuple[()] = ()
        editable_mode = False

        def initialize_options(self) -> None:
            self.build_lib = ""

        def finalize_options(self) -> None:
            self.build_lib = self.build_lib or self.get_finalized_command("build").build_lib

        def run(self) -> None:
            say(f"the target is {target.name}: {target.reason}")
            installed = native.build(target, toolchain) if toolchain else None
            package = (ROOT if self.editable_mode else Path(self.build_lib)) / "mindspeed_ops"
            stage.stage(installed, package, target, toolchain)
            # An editable wheel packs nothing from build_lib, and the start-up hook must lie in site-packages itself.
            top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
            for name in ("mindspeed_ops.pth", "_mindspeed_ops_hook.py"):
                shutil.copyfile(ROOT / "startup" / name, Path(top, name))

    class Build(build):  # type: ignore[misc]
        sub_commands = (*build.sub_commands, ("build_native", None))

        def run(self) -> None:
            # setuptools would pack whatever an earlier build left here.
            shutil.rmtree(Path(self.build_lib) / "mindspeed_ops", ignore_errors=True)
            super().run()

    class TargetDistribution(Distribution):  # type: ignore[misc]
        def has_ext_modules(self) -> bool:
            return target.native

    return {
        "version": target.version,
        "install_requires": toolchain.requirements(target) if toolchain else [f"torch>={OLDEST_TORCH}"],
        "cmdclass": {"build": Build, "build_native": BuildNative},
        "distclass": TargetDistribution,
    }


# An sdist belongs to no target.
setup(
    **({"version": VERSION, "install_requires": [f"torch>={OLDEST_TORCH}"]} if "sdist" in sys.argv else wheel_options())
)
