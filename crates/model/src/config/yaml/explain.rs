//! Rewords the YAML parser's errors, to suggest a fix and to leave out text that may be a secret.

/// The config sections that hold secrets. A stray comma or a missing space there can make YAML read
/// part of a secret as a key, so errors avoid quoting unknown keys in these sections.
const SECRET_SECTIONS: [&str; 8] =
    ["auth", "wans", "pppoe", "controllers", "database", "env", "alarms", "headers"];

/// Rewords the parser's error for an unknown or missing key, or for a value of the wrong kind.
pub fn field(message: &str) -> String {
    let missing = |(place, key)| format!("{place}the key {key} is missing; add it");
    unknown_name(message, "field", "key")
        .or_else(|| unknown_name(message, "variant", "value"))
        .or_else(|| message.split_once("missing field ").map(missing))
        .or_else(|| wrong_type(message))
        .unwrap_or_else(|| message.into())
}

/// Rewords the error for an empty value. Leaves out the key if it may be part of a secret.
pub fn empty_value(message: &str) -> String {
    let place = message.rsplit_once(": ").map_or("", |(place, _)| place);
    // Try every dot as the end of the section's name, because the key itself may contain dots.
    let mut sections = place.rmatch_indices('.').map(|(at, _)| &place[..at]);
    match sections.find(|section| section.rsplit('.').next().is_some_and(is_secret)) {
        Some(section) if !place.ends_with("psk") => {
            format!("{section}: a value is empty; {}", super::walk::FILL_IT_IN)
        }
        _ => message.into(),
    }
}

pub fn syntax(message: &str) -> String {
    if let Some(wrong) = wrong_type(message) {
        return wrong;
    }
    let from_scanner = ["while ", "not allowed", "did not find", "unknown anchor"];
    if from_scanner.iter().any(|phrase| message.contains(phrase)) {
        return format!(
            "{message}; indent with spaces, close each quote and bracket, \
             and quote text that holds special characters"
        );
    }
    if message.contains("repetition limit") {
        return "aliases repeat each other too often; use fewer".into();
    }
    if message.contains("more than one document") {
        return "the file holds more than one YAML document; remove the extra ---".into();
    }
    message.into()
}

/// Removes "at line N column M" from the parser's message, because the error that vsup prints
/// already starts with the line number.
pub fn without_position(message: &str) -> String {
    match message.split_once(" at line ") {
        Some((before, after)) => match after.split_once(", ") {
            Some((_, context)) => format!("{before}, {context}"),
            None => before.to_owned(),
        },
        None => message.to_owned(),
    }
}

fn is_secret(place: &str) -> bool {
    place.split(['.', '[', ':']).any(|key| SECRET_SECTIONS.contains(&key))
}

fn unknown_name(message: &str, serde_word: &str, word: &str) -> Option<String> {
    let (place, rest) = message.split_once(&format!("unknown {serde_word} `"))?;
    let (name, expected) = rest.rsplit_once("`, expected ")?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let fix = match nearest(name, known.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None if is_secret(place) && !is_plain_word(name) => {
            return Some(format!("{place}unknown {word}; use one of {}", known.join(", ")));
        }
        None => format!("use one of {}", known.join(", ")),
    };
    Some(format!("{place}unknown {word} `{name}`; {fix}"))
}

fn is_plain_word(name: &str) -> bool {
    name.len() <= 16 && name.chars().all(|c| c.is_ascii_lowercase() || c == '_')
}

fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    known
        .map(|candidate| (strsim::osa_distance(&name, candidate), candidate))
        .filter(|(distance, candidate)| *distance <= 2 && *distance < candidate.len() - 1)
        .min()
        .map(|(_, candidate)| candidate)
}

fn wrong_type(message: &str) -> Option<String> {
    let (place, rest) =
        message.split_once("invalid type: ").or_else(|| message.split_once("invalid value: "))?;
    let (found, expected) = rest.rsplit_once(", expected ")?;
    let found = match found.split(' ').next() {
        Some("sequence") => "a list",
        Some("map") => "keys and values",
        Some("integer" | "floating") => "an unfit number",
        Some("boolean") => "true or false",
        _ => "text",
    };
    let expected = match expected {
        "a sequence" => "a list such as [one, two]",
        "a boolean" => "true or false",
        "u32" | "u64" => "a whole number",
        "u16" => "a whole number up to 65535",
        "a nonzero u16" => "a whole number from 1 to 65535",
        _ if expected.starts_with("a nonzero") => "a whole number from 1 up",
        _ if expected.starts_with("struct ") => "keys and values, each as `key: value`",
        _ => expected,
    };
    Some(format!("{place}found {found}; write {expected}"))
}
