//! Searching by words, with no regard to case or accents.

use vsup_model::label::folded;

use super::sql::Bindings;

/// Each word is compared with every row, so only the first so many count.
pub const MAX_WORDS: usize = 32;
const MAX_WORD_CHARS: usize = 255;

/// The form in which texts are stored for searching, and in which they are searched for.
pub fn key(text: &str) -> String {
    let mut plain = String::new();
    for character in folded(text).chars() {
        match deunicode::deunicode_char(character).filter(|_| !character.is_ascii()) {
            Some(ascii) => plain.push_str(&ascii.to_lowercase()),
            None => plain.push(character),
        }
    }
    plain
}

pub fn is_too_long(search: &str) -> bool {
    key(search).split_whitespace().nth(MAX_WORDS).is_some()
}

/// For each word of `search`, the SQL `LIKE …` that finds it in a [`key`].
pub fn likes(search: &str, bindings: &mut Bindings) -> Vec<String> {
    let like = |word: &str| {
        let word = format!("{word:.MAX_WORD_CHARS$}");
        let escaped = word.replace('!', "!!").replace('%', "!%").replace('_', "!_");
        format!("LIKE {} ESCAPE '!'", bindings.bind(format!("%{escaped}%")))
    };
    key(search).split_whitespace().take(MAX_WORDS).map(like).collect()
}
