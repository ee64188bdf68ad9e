import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtbuild import RecipeError
from trtbuild.trtexec.shell import find_command

FLAGS = "--fp16 --onnx=net.onnx"
BANNER = "TensorRT.trtexec [TensorRT v100300] [b26] # /opt/trtexec"


@pytest.mark.parametrize(
    "text",
    [
        FLAGS,
        f"$ sudo /usr/src/tensorrt/bin/trtexec {FLAGS}",
        f"CUDA_VISIBLE_DEVICES=0 time ${{TRT}}/bin/trtexec {FLAGS}",
        f'"$TRTEXEC" {FLAGS}',
        f"$CONVERT {FLAGS}",
        f"$(which trtexec) {FLAGS}",
        f'& "C:\\Program Files\\TensorRT\\bin\\trtexec.exe" {FLAGS}',
        f"docker run --rm --device=/dev/nvidia0 trtexec-image trtexec {FLAGS}",
        f"docker run image bash -c 'cd /m && trtexec {FLAGS}'",
        f"      - run: trtexec {FLAGS}  # it's quick",
        f"#!/bin/sh\nset -e\ncd models; trtexec {FLAGS} || exit 1\ntrtexec --loadEngine=a\n",
        f"trtexec {FLAGS} > 'a log' 2>&1 </dev/null &",
        f"trtexec {FLAGS} &>>log |& tee log",
        "trtexec \\\n  --fp16 \\ \n  --onnx=net.onnx\n",
        "trtexec \\ --fp16 \\ --onnx=net.onnx",
        "\ufefftrtexec.exe ^\r\n --fp16 ^\r\n --onnx=net.onnx\r\n",
        "trtexec `\n --fp16 `\n --onnx='net.onnx'",
        "trtexec\n  --fp16\n  --onnx=net.onnx",
        "trtexec\xa0\u2013fp16 \u2014onnx=\u201cnet.onnx\u201d",
        f"&&&& RUNNING {BANNER} {FLAGS}\n[W] doesn't --onnx=a\n&&&& PASSED {BANNER} {FLAGS}\n",
    ],
)
def test_a_command_is_found_as_people_paste_it(text):
    assert find_command(text).words == ("--fp16", "--onnx=net.onnx")


@pytest.mark.parametrize(
    ("typed", "word"),
    [
        (r"--onnx=C:\models\net.onnx", r"--onnx=C:\models\net.onnx"),
        (r'--onnx="C:\my models\net.onnx"', r"--onnx=C:\my models\net.onnx"),
        (r"--onnx=my\ net.onnx", "--onnx=my net.onnx"),
        (r"--shapes=\'in:0\':1x3", "--shapes='in:0':1x3"),
        ("--onnx=$(date; ls)/${{ matrix.name }}", "--onnx=$(date; ls)/${{ matrix.name }}"),
    ],
)
def test_a_word_is_unquoted_and_never_expanded(typed, word):
    assert find_command(f"trtexec {typed}").words == (word,)


def test_a_containers_paths_lead_back_to_the_host():
    command = find_command(f'docker run -v "$PWD":/m --volume=/data:/m/d:ro image trtexec {FLAGS}')
    paths = [command.on_host(path) for path in ("/m/a", "/m/d/b", "/more/c")]
    assert paths == ["./a", "/data/b", "/more/c"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no trtexec"),
        ("ls -l", "no trtexec"),
        ("trtexec --onnx=a\ntrtexec --onnx=b", "2 trtexec commands"),
        ("x" * (2 << 20), "longer than"),
    ],
    ids=range(4),
)
def test_anything_but_one_command_is_refused(text, words):
    with pytest.raises(RecipeError, match=words):
        find_command(text)


@given(st.lists(st.text(st.characters(exclude_characters="\r"))))
def test_what_a_shell_quoted_comes_back(values):
    words = ("--onnx=a", *(f"--flag={value}" for value in values))
    assert find_command(shlex.join(["trtexec", *words])).words == words
