use proptest::prelude::*;

use super::*;

fn of(secrets: &[&str]) -> Mask {
    let mut mask = Mask::default();
    for secret in secrets {
        mask.add(secret);
    }
    mask
}

#[test]
fn each_form_of_a_secret_is_hidden() {
    let mask = of(&["ab\"cd", "one line\nanother", "on", "true", "cdéf", "https://h/path/"]);
    let forms = [
        "ab\"cd",
        "ab\\\"cd",
        "ab%22cd",
        "6162226364",
        "YWIiY2Q",
        "another",
        "ab\"cdéf",
        "cd\\u00e9f",
        "https://h/path",
        "https:\\/\\/h\\/path",
    ];
    for form in forms {
        assert_eq!(mask.text(&format!("on <{form}> true")), "on <********> true");
    }
}

#[test]
fn a_secret_is_found_whichever_of_its_characters_are_escaped() {
    let mask = of(&["aB3/xY9+Qw==", "red fox&Hat", "\"Zq9'k/é😀"]);
    let forms = [
        "aB3/xY9%2BQw%3D%3D",
        "red+fox%26Hat",
        "red fox\\u0026Hat",
        "72:65:64:20:66:6f:78:26:48:61:74",
        "%22Zq9'k%2f%c3%a9%F0%9F%98%80",
        "\\\"Zq9'k\\/\\u00E9\\ud83d\\ude00",
        "\\\\\\\"Zq9'k\\\\/\\\\u00e9😀",
    ];
    for form in forms {
        let masked = mask.text(&format!("<{form}>"));
        assert_eq!(masked.replace("******** ", ""), "<********>", "{form}");
    }
}

#[test]
fn a_configured_urls_password_is_hidden_whatever_it_holds() {
    for password in ["12/SECRET", "p@ss/SECRET", "/SECRET"] {
        let url = format!("amqp://box:{password}@broker");
        let mut mask = Mask::default();
        mask.add_urls_in(&url);
        assert!(!mask.text(&url).contains("SECRET"), "{url}");
    }
}

#[test]
fn the_password_of_any_url_is_hidden_and_the_rest_stays() {
    for (url, shown) in [
        ("--proxy=http://noc:pw@192.0.2.1:3128", "--proxy=http://noc:********@192.0.2.1:3128"),
        ("mqtts://box:p@ss@broker/x", "mqtts://box:********@broker/x"),
        ("amqp://box:a/b#c@broker", "amqp://box:********@broker"),
        ("redis://:pw@cache,redis://:pw2@other", "redis://:********@other"),
        ("amqp://box:/pw@broker", "amqp://box:********@broker"),
        ("https:\\/\\/noc:pw@host\\/", "noc:********@host\\/"),
        ("jdbc:postgresql://db/?password=pw&user=u", "?password=********&user=u"),
        ("https://0123456789abcdef@git", "https://********@git"),
        ("ssh://root@box http://box:80/a@b", "ssh://root@box http://box:80/a@b"),
    ] {
        let masked = Mask::default().text(url);
        assert!(masked.ends_with(shown) && !masked.contains("pw"), "{masked}");
    }
}

#[test]
fn a_urls_password_is_hidden_when_it_stands_alone() {
    let mask = of(&["postgres://app:s3%2Fcret@db/"]);
    assert_eq!(mask.text("as s3/cret or s3%2Fcret"), "as ******** or ********");
}

#[test]
fn so_is_the_rest_of_a_secret_that_was_cut() {
    let mask = of(&["very-secret"]);
    let filler = "x".repeat(LAST_BYTES);
    let lines = ["\u{fffd}-secret and more", "secret", "very-", "secret", &filler];
    let lines = lines.map(String::from);
    let masked = ["******** and more", "secret", "********", "********"];
    assert_eq!(mask.last_lines(&lines)[..4], masked);
    assert_eq!(mask.last_lines(&lines[1..2]), ["secret"]);
}

proptest! {
    #[test]
    fn base64_is_found_wherever_it_starts_and_its_line_is_split(
        before in "[a-z]{0,9}",
        secret in "[A-Z]{12,30}",
        split in 0..16_usize,
    ) {
        let mut encoded = BASE64_STANDARD_NO_PAD.encode(format!("{before}{secret}!"));
        let whole = encoded.len();
        // The stamp ends with a bracket, because a digit there may happen to continue the Base64.
        encoded.insert_str(split, "\n[12:00:01] ");
        let stamp: Stamp = |line| line.split(' ').next().unwrap();
        let masked = of(&[&secret]).log(&format!("[12:00:00] {encoded}"), stamp);
        let left = masked.chars().filter(|c| !"* \n".contains(*c)).count() - 20;
        prop_assert!(masked.contains("\n[12:00:01] "));
        prop_assert!(whole - left >= secret.len() * 8 / 6 - 1, "{}", masked);
    }
}
