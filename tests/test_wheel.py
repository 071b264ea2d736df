"""What the built wheel holds, read from the file in dist/."""

import io
import stat
import zipfile
from email import message_from_bytes

import pytest
import torch
from elftools.elf.elffile import ELFFile
from processes import INSTALLED, ROOT, TARGET

import mindspeed_ops

VENDOR = "mindspeed_ops/_cann_ops_custom/vendors/mindspeed_transformer"
DF_BIND_NOW, DF_SYMBOLIC, PF_X = 8, 2, 1


@pytest.fixture(scope="module")
def wheel():
    newest = max(
        (ROOT / "dist").glob(f"mindspeed_ops-*+{TARGET.replace('_', '.')}-*.whl"), key=lambda p: p.stat().st_mtime
    )
    with zipfile.ZipFile(newest) as archive:
        assert archive.read("mindspeed_ops/manifest.json") == (INSTALLED / "manifest.json").read_bytes()
        yield archive


@pytest.fixture(scope="module")
def libraries(wheel):
    found = {name: ELFFile(io.BytesIO(wheel.read(name))) for name in wheel.namelist() if name.endswith(".so")}
    assert f"{VENDOR}/op_api/lib/libcust_opapi.so" in found
    assert any(name.startswith("mindspeed_ops/mindspeed_ops_C.cpython-") for name in found)
    return found


def dynamic_tags(library):
    return {tag.entry.d_tag: tag.entry.d_val for tag in library.get_section_by_name(".dynamic").iter_tags()}


def symbols(library, defined):
    table = library.get_section_by_name(".dynsym").iter_symbols()
    return {symbol.name for symbol in table if symbol.name and (symbol["st_shndx"] != "SHN_UNDEF") == defined}


def test_every_library_is_hardened(libraries):
    for name, library in libraries.items():
        tags, segments = dynamic_tags(library), {s["p_type"]: s["p_flags"] for s in library.iter_segments()}
        assert not {"DT_RPATH", "DT_RUNPATH"} & set(tags), name
        assert "PT_GNU_RELRO" in segments and tags["DT_FLAGS"] & DF_BIND_NOW, name
        assert not segments["PT_GNU_STACK"] & PF_X, name
        assert tags["DT_FLAGS"] & DF_SYMBOLIC, name
        by_the_device_compiler = TARGET != "host" and "catlass" in name
        assert "__stack_chk_fail" in symbols(library, defined=False) or by_the_device_compiler, name


@pytest.mark.skipif(TARGET != "host", reason="for a chip, CANN's rules decide what the vendor package exports")
def test_only_the_interfaces_are_exported(libraries):
    for name, library in libraries.items():
        exported = symbols(library, defined=True)
        if name.endswith("libcust_opapi.so"):
            assert exported and all(symbol.startswith("aclnnMindspeed") for symbol in exported)
            assert "DT_SONAME" not in dynamic_tags(library)
        elif "mindspeed_ops_C" in name:
            assert exported == {"PyInit_mindspeed_ops_C"}
        elif "/lib/libmindspeed_" in name:
            assert all(symbol.startswith("acl") or "mindspeed" in symbol for symbol in exported)


def test_the_metadata_names_the_target_and_the_torch(wheel):
    (path,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
    metadata = message_from_bytes(wheel.read(path))
    assert metadata["Version"].endswith("+" + TARGET.replace("_", "."))
    assert metadata["Version"] == mindspeed_ops.__version__
    assert "torch=={}.{}.*".format(*torch.__version__.split(".")) in metadata.get_all("Requires-Dist")
    assert not wheel.filename.endswith("any.whl")


def test_the_catlass_libraries_come_with_their_licence(wheel, libraries):
    for name in ("gemm", "delta_rule"):
        assert f"mindspeed_catlass_{name}" in symbols(
            libraries[f"mindspeed_ops/lib/libmindspeed_catlass_{name}.so"], True
        )
    assert b"CANN Open Software License" in wheel.read("mindspeed_ops/lib/CATLASS-LICENSE")


def test_it_holds_plain_readable_files_of_one_package(wheel):
    for entry in wheel.infolist():
        mode = entry.external_attr >> 16
        assert entry.filename.startswith(("mindspeed_ops/", "mindspeed_ops-", "mindspeed_ops.pth", "_mindspeed_ops_"))
        assert stat.S_ISREG(mode) and mode & stat.S_IROTH, entry.filename
    assert f"{VENDOR}/op_api/include/aclnn_mindspeed_norm.h" in wheel.namelist()
