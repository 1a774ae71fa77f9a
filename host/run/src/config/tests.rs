//! Run files and overrides that are too large, or made at random.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{Override, RunFile};

fn refusal(text: &str, overrides: &[String]) -> Option<String> {
    let read = || {
        let mut file = RunFile::of_text(text);
        file.overrides =
            overrides.iter().map(|set| set.parse::<Override>()).collect::<Result<_, _>>()?;
        let config = file.settings()?;
        config.training()?;
        file.check_inputs(&config)
    };
    read().err().map(|error| format!("{error:#}"))
}

#[test]
fn input_past_a_limit_gets_a_short_refusal() {
    let long = "x".repeat(100_000);
    let nested = |key: &str| format!("{}1{}", format!("{{ {key} = ").repeat(40), " }".repeat(40));
    for (text, set, expected) in [
        ("model.mlp.hidden = [60000, 60000]".into(), None, "the limit is 1000000000"),
        (format!("model.mlp.hidden = [{}]", "1,".repeat(2000)), None, "the limit is 1000"),
        ("trainer.threads = 100000".into(), None, "the limit is 1024"),
        ("[[hook]]\nuse = 'a'\n".repeat(1001), None, "hook has 1001 tables"),
        (format!("a = {}", nested("a.a.a")), None, "deeper than the limit of 64"),
        (format!("a = {}", nested(&["a"; 70].join("."))), None, "deeper than the limit of 64"),
        (format!("a = {}", "[".repeat(50_000)), None, "not valid TOML"),
        (format!("{}a = 1", "a.".repeat(50_000)), None, "not valid TOML"),
        (format!("seed = '{long}'"), None, "give a whole number"),
        (format!("{long} = 1"), None, "unknown key"),
        (String::new(), Some(format!("{}a=1", "a.".repeat(50_000))), "the limit is 64"),
        (String::new(), Some(format!("{}=1", ".".repeat(50_000))), "the limit is 64"),
        (String::new(), Some(format!("a={}", nested(&["a"; 70].join(".")))), "the limit of 64"),
        (String::new(), Some(long.clone()), "write KEY=VALUE"),
        (format!("name = '{long}'"), Some(format!("name.{long}=1")), "is no table"),
        (String::new(), Some(format!("seed={}", "[".repeat(50_000))), "give a whole number"),
    ] {
        let message = refusal(&text, set.as_slice()).unwrap();
        assert!(message.contains(expected) && message.len() < 1500, "{message:.2000}");
    }
}

const TEXT: &str = "model.mlp.hidden = [4]\ndata.train.file = 'a'\n[[optimizer]]\nname = 'a'\n\
                    group = [{ params = '*' }]\n[[hook]]\nuse = 'b'\nconfig.x = [[1], {}]";

fn change() -> impl Strategy<Value = String> {
    let words = "name seed out model mlp hidden data train val file trainer max_time ranks precision \
                 optimizer group params lr hook tracker scheduler metric kind use config limits grant \
                 a b x 0 1 2 +0 -1 18446744073709551615 é \"";
    let values = "1 -1 0 1e400 nan -inf 9223372036854775807 true '' 'a' a [] [[]] [{}] [1,'a'] {} \
                  {use='c'} {name='a',kind='sgd'} 1979-05-27 07:32:00 1:2:3 99999999999999999999h \
                  a://@?&=# = \u{0}";
    let word = select(words.split(' ').collect::<Vec<_>>());
    let value = prop_oneof![4 => select(values.split(' ').map(String::from).collect::<Vec<_>>()), 1 => ".{0,12}"];
    let start = select(vec![
        "",
        "hook.",
        "hook.b.config.",
        "optimizer.",
        "trainer.",
        "data.val.",
        "model.",
    ]);
    (start, prop::collection::vec(word, 1..4), value)
        .prop_map(|(start, key, value)| format!("{start}{}={value}", key.join(".")))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_override_is_taken_or_refused_in_one_short_message(changes in prop::collection::vec(change(), 1..4)) {
        let message = refusal(TEXT, &changes);
        prop_assert!(message.as_ref().is_none_or(|text| text.len() < 1500 && (text.starts_with("run") || text.starts_with("--set"))), "{:?}", message);
    }
}
