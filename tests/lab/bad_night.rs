//! A made-up bad release among 5,000 branches, worked in a real browser from the first screen to all
//! clear.

use serde_json::Value;

use crate::bad_release::{self, RELEASE};
use crate::console::assert_is_sound;
use crate::rig::*;

const CONFIG: &str = "check_in: 15m\nalarms: [{webhook: 'http://127.0.0.1:8000/', acks: true}]\n";

/// Gives an order for the present view, and expects the page to have counted `count` before.
#[track_caller]
fn order(browser: &Browser, kind: &str, count: &str, note: &str) {
    browser.click(&format!("#order-{kind}"));
    browser.until_text("#order h1", &format!(" {count} branches?"));
    if !note.is_empty() {
        browser.click("#note");
        browser.press(note);
    }
    browser.take_picture(&format!("order-{kind}-{}", browser.value("innerWidth")));
    browser.submit("#confirm");
    browser.until_text("#outcome", &format!(" {count} branches."));
}

fn an_operator_works_a_bad_release(width: u32) {
    let switch = Switch::new();
    let mut controller =
        Controller::new(switch.host("main", 1), &format!("{}{CONFIG}", Controller::MAIN));
    let config = path("main/controller.yaml");
    crate::made_up_fleet::make_up(&config, 5000).unwrap();
    let broken = bad_release::roll_out(&config, 300).unwrap();
    let sink = Sink::start(&controller.host, "127.0.0.1:8000");
    let count_told = |is_counted: fn(&Value) -> bool| {
        sink.posts().iter().filter(|post| is_counted(&post.json())).count()
    };
    controller.start();
    let browser = Browser::with_token(&Caller::new(&controller, "noc --role operator"), width);

    browser.visit("");
    browser.until_text("#attention", "306 need someone now");
    let incident = browser.text(".incident");
    for part in [
        "300 branches",
        "dataplane, exit 1",
        &format!("All have release {RELEASE}; of the 4,700 others, none does"),
    ] {
        assert!(incident.contains(part), "{part}: {incident}");
    }
    assert_eq!(
        browser.value(
            "document.querySelector('.incident').getBoundingClientRect().bottom < innerHeight"
        ),
        true
    );
    let heights = "[...document.querySelector('.chart svg').children].map(bar => bar.getBoundingClientRect().height)";
    assert_eq!(browser.value(&format!("new Set({heights}).size > 5")), true);
    browser.take_picture(&format!("bad-night-{width}"));
    assert_is_sound(&browser, width);

    browser.click(".incident .title a");
    browser.until_text("h1", "300 branches of 5,000");
    browser.take_picture(&format!("incident-{width}"));
    assert_is_sound(&browser, width);
    order(&browser, "ack", "300", "rolling back");
    browser.until_text("#incident", "✓ acknowledged");
    until("the acknowledgements", || {
        count_told(|event| event["ack"]["note"] == "rolling back") == 300
    });
    order(&browser, "mute", "300", "ticket 7");
    order(&browser, "summon", "300", "");
    assert_eq!(controller.until_listed(&broken[299], |_| true)["summoned"], true);

    // One more branch falls, and pages nobody. Then the rollback reaches all but ten.
    let late = crate::made_up_fleet::name(1);
    bad_release::hear(&config, vec![(late.clone(), bad_release::crash(&late), 0)]).unwrap();
    browser.until_text("#incident", "1 muted");
    let mended = broken[10..].iter().chain([&late]);
    let clears =
        mended.map(|name| (name.clone(), bad_release::event(name, MAINTENANCE, "cleared", 3), 0));
    bad_release::hear(&config, clears.collect()).unwrap();
    browser.until_text("h1", "10 branches of 5,000");
    order(&browser, "clear", "10", "");
    browser.until_text("#no-match", "This incident is over");
    until("the clears", || count_told(|event| event["state"] == "cleared") == 300);
    assert!(sink.posts().iter().all(|post| post.json()["branch"] != *late));

    browser.click("#first-screen");
    browser.until_text("#muted", "1 mute is in force");
    browser.click("#muted a");
    browser.until_text("#mutes", "ticket 7");
    browser.take_picture(&format!("mutes-{width}"));
    assert_is_sound(&browser, width);
    browser.submit("#mutes button");
    browser.until_text("main", "No mutes to show");
    for (kind, count) in [("ack", "6"), ("clear", "12")] {
        browser.visit("incidents");
        let link = format!(
            "[...document.querySelectorAll('.title a')].find(link => link.text == '{count} branches')"
        );
        browser.value(&format!("{link}.click()"));
        browser.until_text("h1", &format!("{count} branches of"));
        order(&browser, kind, count, "");
    }
    browser.visit("incidents");
    browser.until_text("main", "All clear");
    browser.visit("");
    browser.until_text("#attention", "0 need someone now");
    assert_is_sound(&browser, width);
}

#[test]
fn on_a_desktop() {
    lab(|| an_operator_works_a_bad_release(1280));
}

#[test]
fn on_a_phone() {
    lab(|| an_operator_works_a_bad_release(390));
}
