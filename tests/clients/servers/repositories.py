"""The files of a small PyPI, npm registry and Debian mirror, by path."""

import hashlib
import io
import json
import tarfile
import zipfile


def tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", format=tarfile.GNU_FORMAT) as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def pypi():
    buffer, info = io.BytesIO(), "greeting-1.0.dist-info"
    with zipfile.ZipFile(buffer, "w") as wheel:
        wheel.writestr("greeting.py", "print('hello from a wheel')\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    path, data = "/packages/greeting-1.0-py3-none-any.whl", buffer.getvalue()
    link = f"https://files.pythonhosted.org{path}#sha256={sha256(data)}"
    return {path: data, "/simple/greeting/": f'<!DOCTYPE html><a href="{link}">1.0</a>'.encode()}


def npm():
    package = {"name": "@acme/greeting", "version": "1.0.0"}
    files = {"package/package.json": json.dumps(package), "package/index.js": "// hello from npm\n"}
    path, data = "/@acme/greeting/-/greeting-1.0.0.tgz", tarball(files)
    dist = {
        "tarball": f"https://registry.npmjs.org{path}",
        "shasum": hashlib.sha1(data).hexdigest(),
    }
    index = {
        "name": package["name"],
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": package | {"dist": dist}},
    }
    return {path: data, "/@acme/greeting": json.dumps(index).encode()}


def debian(name, root, suite, component):
    """One package, with a version that apt has to encode in a URL."""
    version = "1.0+a~b"
    control = f"Package: {name}\nVersion: {version}\nArchitecture: all\n"
    control += "Maintainer: a <a@a.test>\nDescription: a test\n"
    members = {
        "debian-binary": b"2.0\n",
        "control.tar.gz": tarball({"./control": control}),
        "data.tar.gz": tarball({f"./opt/{name}": f"{name}\n"}),
    }
    deb = b"!<arch>\n"
    for member, data in members.items():
        deb += f"{member:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode()
        deb += data + b"\n" * (len(data) % 2)
    file = f"pool/{name}_{version}_all.deb"
    index = f"{control}Filename: {file}\nSize: {len(deb)}\nSHA256: {sha256(deb)}\n".encode()
    release = "Suite: stable\n" if suite else ""
    release += "Date: Sat, 01 Jan 2000 00:00:00 UTC\n"
    release += f"SHA256:\n {sha256(index)} {len(index)} {component}Packages\n"
    return {
        f"{root}{file}": deb,
        f"{root}{suite}Release": release.encode(),
        f"{root}{suite}{component}Packages": index,
    }


FILES = (
    pypi()
    | npm()
    | debian("pooled", "/debian/", "dists/stable/", "main/binary-amd64/")
    | debian("flat", "/debian/flat/", "", "")
)
