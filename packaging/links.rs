//! Fails if a Markdown file links to a file or a heading that does not exist. The argument is a
//! directory with the README and `docs`: `make deb` names that of the package, and the test checks
//! the source.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

fn main() -> Result<()> {
    let root = std::env::args_os().nth(1).context("name a directory")?;
    check(Path::new(&root))
}

fn check(root: &Path) -> Result<()> {
    let mut pages = pages_in(root)?;
    for directory in ["docs", "docs/guides"] {
        pages.extend(pages_in(&root.join(directory))?);
    }
    let mut dead = Vec::new();
    for page in pages {
        for link in links_in(&std::fs::read_to_string(&page)?) {
            if !leads_somewhere(&page, &link) {
                dead.push(format!("{}: {link}", page.display()));
            }
        }
    }
    ensure!(dead.is_empty(), "these links are dead:\n{}", dead.join("\n"));
    Ok(())
}

fn pages_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        directory.read_dir().with_context(|| format!("cannot read {}", directory.display()))?;
    let paths = entries.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|kind| kind == "md")).collect())
}

/// Links to other sites are left out.
fn links_in(markdown: &str) -> Vec<String> {
    let links = Parser::new_ext(markdown, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            Some(dest_url.to_string())
        }
        _ => None,
    });
    links.filter(|link| !link.contains("://")).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let Some((file, anchor)) = link.split_once('#') else {
        return page.with_file_name(link).exists();
    };
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    std::fs::read_to_string(target)
        .is_ok_and(|text| anchors_in(&text).iter().any(|own| own == anchor))
}

/// The anchor of each heading, as GitHub forms it.
fn anchors_in(markdown: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    let mut heading = None;
    for event in Parser::new(markdown) {
        match (event, &mut heading) {
            (Event::Start(Tag::Heading { .. }), _) => heading = Some(String::new()),
            (Event::Text(text) | Event::Code(text), Some(heading)) => {
                let is_kept =
                    |character: &char| character.is_alphanumeric() || "-_".contains(*character);
                heading.extend(text.to_lowercase().replace(' ', "-").chars().filter(is_kept));
            }
            (Event::End(TagEnd::Heading(_)), _) => anchors.extend(heading.take()),
            _ => {}
        }
    }
    anchors
}

#[test]
fn the_manual_has_no_dead_link() {
    check(Path::new(env!("CARGO_MANIFEST_DIR"))).unwrap();
}

#[test]
fn a_missing_file_and_a_missing_heading_are_found() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(root.path().join("docs/guides")).unwrap();
    let page = "# The `run_dir`\n[a](#the-run_dir) [b](#other) [c](docs) [d](gone.md)";
    std::fs::write(root.path().join("README.md"), page).unwrap();
    let error = check(root.path()).unwrap_err().to_string();
    let dead: Vec<_> = error.lines().filter_map(|line| Some(line.split_once(": ")?.1)).collect();
    assert_eq!(dead, ["#other", "gone.md"]);
}
