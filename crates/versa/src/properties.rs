use proptest::prelude::*;
use proptest::sample::{Index, select};
use vsup_model::snapshot::Credential;

use super::recognises;
use super::tests::{BRACES, KEY, SET, psk, snapshot};

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

/// Generates a random value for a setting: either quoted text, which may span lines and look like
/// statements, or an unquoted word that looks like a regular expression.
fn any_value() -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        "[ -~]{0,12}",
        "\\PC{0,4}",
        "[\n{};\"\\\\\\[\\] #]{1,6}",
        Just("\nset system identification name OTHER\n".to_owned()),
    ];
    let text = prop::collection::vec(piece, 0..6).prop_map(|pieces| quoted(&pieces.concat()));
    prop_oneof![text, "[a-z^/(][!-~]{0,20}[a-z$)*]"]
}

fn insert_before(sample: &str, marker: &str, place: Index, statement: &str) -> String {
    let places: Vec<_> = sample.match_indices(marker).map(|(at, _)| at + marker.len()).collect();
    let line_start = sample[..*place.get(&places)].rfind('\n').unwrap() + 1;
    format!("{}{statement}\n{}", &sample[..line_start], &sample[line_start..])
}

proptest! {
    #[test]
    fn arbitrary_bytes_are_refused(bytes in prop::collection::vec(any::<u8>(), 0..400)) {
        recognises(&vsup_model::config::input::decode(&bytes).0);
        prop_assert!(snapshot(bytes).is_err());
    }

    #[test]
    fn a_mutated_sample_never_panics_or_leaks_its_key(
        sample in select(&[SET, BRACES][..]),
        edits in prop::collection::vec(
            (any::<Index>(), 0..6usize, prop_oneof![any::<u8>(), select(&b"{};\"[]\\ \n\x1b\x08"[..])]),
            1..8,
        ),
    ) {
        let mut bytes = sample.replace(KEY, "QQQQQQQQQQQQ").into_bytes();
        for (place, length, byte) in edits {
            let start = place.index(bytes.len() - length);
            bytes.splice(start..start + length, [byte]);
        }
        recognises(&vsup_model::config::input::decode(&bytes).0);
        let error = snapshot(bytes).err().unwrap_or_default();
        prop_assert!(!error.contains("QQQ"), "{error}");
    }

    #[test]
    fn unrelated_statements_change_nothing(value in any_value(), place: Index) {
        let set = insert_before(SET, "\nset ", place, &format!("set urls list pattern {value}"));
        prop_assert_eq!(snapshot(set), snapshot(SET));
        let block = format!("urls {{\n pattern {value};\n}}");
        let braces = insert_before(BRACES, "  }", place, &block);
        prop_assert_eq!(snapshot(braces), snapshot(SET));
    }

    #[test]
    fn both_forms_agree_on_any_key(key in "k[ -~é\n]{0,30}") {
        let [set, braces] = [SET, BRACES].map(|sample| snapshot(sample.replace(KEY, &quoted(&key))));
        prop_assert_eq!(&set, &braces);
        prop_assert_eq!(set.unwrap().credential, Credential::Psk(psk(&key)));
    }
}
