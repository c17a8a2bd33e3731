import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamline.errors import ModelFileError
from seamline.formats.folders import stays_inside
from seamline.formats.hub_names import HubName, choose_gguf, parse_hub_name

REPO = "owner/Tiny-7B-GGUF"


def split(stem):
    return [f"{stem}-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a/b", HubName("a/b")),
        ("a/b:latest", HubName("a/b")),
        ("hf.co/a/b:Q8_0", HubName("a/b", "Q8_0")),
        ("huggingface.co/a/b:latest", HubName("a/b")),
        ("a/b:Q8_0/my model.gguf", HubName("a/b", "Q8_0/my model.gguf")),
        ("hf://a/b/m.gguf", HubName("a/b", "m.gguf")),
        ("https://huggingface.co/a/b/", HubName("a/b")),
        ("https://huggingface.co/a/b/resolve/v2/x/m%2B.gguf?download=true", HubName("a/b", "x/m+.gguf", "v2")),
        ("models/absent.gguf", None),
        ("a/b/c", None),
        ("https://example.com/a/b", None),
    ],
)
def test_names(text, name):
    assert parse_hub_name(text) == name


@given(st.lists(st.sampled_from(["hf.co/", "a/b", "/", "..", ":", "/blob/", "m.gguf", "%2F", "\n", "."])).map("".join))
def test_no_name_leads_out_of_the_cache(text):
    name = parse_hub_name(text) or HubName(REPO)
    assert stays_inside(f"{name.repo}/{name.revision}")


@pytest.mark.parametrize(
    ("tag", "wanted", "others"),
    [
        ("Q4_K_M", "tiny-7b-q4_k_m.gguf", split("tiny-7b-q4_k_m")),
        (None, "tiny-7b-q4_k_m.gguf", [*split("tiny-7b-q4_k_m"), "tiny-7b-q8_0.gguf"]),
        ("Q8_0", "M-Q8_0.gguf", split("Q8_0/M-Q8_0")),
        (None, "M-Q8_0.gguf", ["M-F16.gguf", "M-Q2_K.gguf", split("M-Q4_K_M")[0]]),
        (None, "M-Q5_K_M.gguf", ["M-Q5_0.gguf", "M-Q5_K_S.gguf", "M-Q6_K.gguf", "M-IQ1_S.gguf"]),
        (None, "M-UD-Q4_K_XL.gguf", ["M-UD-Q2_K_XL.gguf", "M-BF16.gguf"]),
        (None, "M-F16.gguf", ["mmproj-M-Q8_0.gguf", "mtp-M-Q8_0.gguf", "M.imatrix.gguf", "MTP/M-Q8_0-MTP.gguf"]),
        ("Q8_0", "M-Q8_0.gguf", ["mtp-M-Q8_0.gguf", "M.mmproj-Q8_0.gguf", "M-MTP-Q8_0.gguf"]),
        ("Q4_K_M", "Tiny-7B-Q4_K_M.gguf", ["Tiny-7B-Q4_K_M-imat.gguf", "Other-Q4_K_M.gguf"]),
        (None, "Phi-3-mini-q4.gguf", ["Phi-3-mini-fp16.gguf"]),
        (None, "M-q4km.gguf", ["M-q6k.gguf", "M-f16.gguf"]),
        (None, "M-Q5_0.gguf", ["M-Q4_0_4_4.gguf"]),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf", ["M-Q4_K.gguf"]),
        (None, "M-NVFP4.gguf", ["M-F8_E4M3.gguf", "M-Q2_0.gguf", "M-Q1_0.gguf"]),
        (None, "M-F8_E4M3.gguf", ["M-BF16.gguf", "M-Q1_0.gguf"]),
        ("q1_0", "M-Q1_0.gguf", ["M-TQ1_0.gguf", "M-FP8.gguf"]),
        ("F16", "M-f16.gguf", ["M-bf16.gguf"]),
        (None, "M-Q4_K_M-imatrix.gguf", ["imatrix.gguf"]),
        ("b/M.gguf", "b/M.gguf", ["a/M.gguf", "M.gguf"]),
        ("mtp-M.gguf", "mtp-M.gguf", ["M.gguf"]),
    ],
)
def test_the_choice_of_a_file(tag, wanted, others):
    assert choose_gguf(HubName(REPO, tag), {wanted, *others, "README.md"})[0] == wanted


@pytest.mark.parametrize("files", [["a.gguf", "b.gguf"], ["1B/m-Q8_0.gguf", "3B/m-Q8_0.gguf"]])
def test_different_models_are_not_chosen_among(files):
    with pytest.raises(ModelFileError, match=f"several GGUF files.*{files[0]}, {files[1]}"):
        choose_gguf(HubName(REPO), files)
