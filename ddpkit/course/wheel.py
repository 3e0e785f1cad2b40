"""Pack the running copy of ddpkit as a wheel, for an exported lesson to carry.

A build tool would need the source tree, which an installed ddpkit does not have. A wheel is only a
zip file of the package and four small text files, so this writes one directly.
"""

import base64
import hashlib
import io
import zipfile
from importlib.metadata import distribution

from ddpkit.resources import PACKAGE, bundled


def pack() -> tuple[str, bytes]:
    """The wheel's file name and contents: the library and its data, without the lessons.

    Only its extras have requirements, so installing it cannot change any other package.
    """
    installed = distribution("ddpkit")
    sources = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")]
    files = {
        f"ddpkit/{path.relative_to(PACKAGE).as_posix()}": path.read_bytes() for path in sources
    }
    for path in bundled("data").iterdir():
        if path.is_file() and not path.name.startswith("."):
            files[f"ddpkit/_bundled/data/{path.name}"] = path.read_bytes()

    name = f"ddpkit-{installed.version}"
    metadata = ["Metadata-Version: 2.1", "Name: ddpkit", f"Version: {installed.version}"]
    metadata += [f"Provides-Extra: {x}" for x in installed.metadata.get_all("Provides-Extra", [])]
    metadata += [
        f"Requires-Dist: {need}" for need in installed.requires or [] if "extra ==" in need
    ]
    about = {
        "METADATA": "\n".join([*metadata, ""]),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }
    files |= {f"{name}.dist-info/{file}": text.encode() for file, text in about.items()}
    record = f"{name}.dist-info/RECORD"
    lines = [f"{path},sha256={_digest(data)},{len(data)}" for path, data in sorted(files.items())]
    files[record] = "\n".join([*lines, f"{record},,\n"]).encode()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file, data in sorted(files.items()):
            # A bare ZipInfo has a fixed date, so the same code always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(file), data, zipfile.ZIP_DEFLATED)
    return f"{name}-py3-none-any.whl", buffer.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
