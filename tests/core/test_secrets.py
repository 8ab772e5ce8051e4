import pytest

from stabsearch.core.secrets import MASK, masked, masked_command

SECRET = "s3cr3tV4lue99"


@pytest.mark.parametrize(
    "text",
    [
        "hub_token: {}",
        '"apiKey": "{}"',
        "export WANDB_API_KEY={}",
        "train.py --hf-token {} --lr 0.1",
        "logger.wandb.api_key='{}'",
        "could not connect to postgresql://me:{}@db/runs",
        "login failed with password {} for me",
        "Authorization: Bearer {}",
        "GET https://bucket/file?X-Amz-Signature={}&a=1",
        "train.py --hf_key {0} --mlflow-pwd {0} --my-service-token {0}",
        "https://{}@host/repo.git",
        "wandb:\n  key: {}\nlr: 0.1",
        "hub_token: >-\n  {}\nlr: 0.1",
        "connect(user='me', password='{}')",
    ],
)
def test_a_secret_is_masked_and_nothing_else(text):
    assert masked(text.format(SECRET)) == text.format(MASK)
    assert masked(text.format(MASK)) == text.format(MASK)


def test_a_token_is_known_by_its_form_and_a_known_one_anywhere():
    assert masked(f"401 for hf_{'aB3' * 11}.") == f"401 for {MASK}."
    assert masked("401 for opensesame.", ["opensesame"]) == f"401 for {MASK}."


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer gpt2-large --max-tokens 4096 --eos_token endoftext --text_key content",
        "--use_auth_token True --token_type wordpiece --hf-token --verbose",
        "--loss_token answer_only --modifier_token sks1 data/sk-wiki-tokenized-2024-train.bin",
        'response_token: "### Response:"\nlabel_key: sentiment_label\npassword: $DB_PASSWORD',
        "password authentication failed for user me",
        "hub_token: ${oc.env:HF_TOKEN}\napi_key: {key}\ntoken: null\nloss/token: 2.302585",
        "NaN in the forward pass: model.layers.0.attention.key",
        "Unexpected key(s) in state_dict: encoder.key.weight",
        "Expected more than 1 value in this pass: torch.Size([1, 8])",
    ],
)
def test_settings_and_sentences_are_left_alone(text):
    assert masked(text) == text
    assert masked_command(text.split()) == text.split()


def test_a_password_may_have_several_words_or_begin_as_a_variable_does():
    assert masked("passphrase: correct horse # mine") == f"passphrase: {MASK} # mine"
    assert masked_command(["--password", "$uperS3cret"]) == ["--password", MASK]


def test_a_short_password_is_masked_beside_its_flag_alone():
    words = ["train.py", "--password", "a b", "--name", "a b", "db_password=x"]
    assert masked_command(words) == [*words[:2], MASK, *words[3:5], f"db_password={MASK}"]
