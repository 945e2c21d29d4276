//! Finds what copy and paste leaves in a YAML file, such as Markdown fences and no-break spaces.
//! These are hard to see, and the parser's errors for them are misleading.

/// Finds the first line with a copy-and-paste artefact, up to the line where parsing failed.
/// Returns the line number and how to fix the line.
pub fn cause(text: &str, failed_at: usize) -> Option<(usize, &'static str)> {
    let blamed = |line: &str, number| {
        let indent = &line[..line.len() - line.trim_start().len()];
        let key_end = line.split_once(':').filter(|(key, _)| !key.contains('#'));
        if line.starts_with("```") {
            Some(crate::config::input::MARKDOWN_FENCE)
        } else if indent.contains('\t') && number == failed_at {
            // Report a tab only if it is on the line where parsing failed. On other lines it may be
            // a valid part of an embedded script.
            Some("the line is indented with a tab; indent with spaces")
        } else if indent.contains('\u{a0}') || key_end?.1.starts_with('\u{a0}') {
            Some("the line holds a no-break space (U+00A0); type a plain space in its place")
        } else {
            None
        }
    };
    let mut lines = text.lines().zip(1..=failed_at);
    lines.find_map(|(line, number)| Some((number, blamed(line, number)?)))
}
