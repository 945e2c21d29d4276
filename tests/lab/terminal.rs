//! From sign-in at a real provider to the console's terminal and its replay, in a real browser.

use serde_json::json;

use crate::broken_box::{BROKEN_ACCOUNTS, DAMAGED_PAM, DAMAGED_SSHD, DROP_INPUT, DROP_OUTPUT};
use crate::rig::*;

const ESCAPE: &str = "\u{e00c}";

/// Starts a branch whose accounts and firewall are broken, and whose clock is ten years behind.
fn broken_branch(snapshot: &str) -> Branch {
    let mut branch = Branch::new(Branch::APP);
    branch.import(snapshot);
    sh(&format!("nft add table inet box; {DROP_INPUT}; {DROP_OUTPUT}; cp -a /etc /run/lab/etc"));
    // Only the branch gets the broken /etc.
    let script = format!(
        "mount --bind /run/lab/etc /etc; {DAMAGED_SSHD}; {DAMAGED_PAM}; {BROKEN_ACCOUNTS}
         export LD_PRELOAD=$(ls /usr/lib/*/faketime/libfaketimeMT.so.1) FAKETIME=-10y DONT_FAKE_MONOTONIC=1
         exec vsup run --config /run/lab/branch/vsup.yaml"
    );
    branch.start_as(Host::BRANCH.command("unshare").args(["--mount", "sh", "-ec", &script]));
    branch.until("the clock's warning", |status| status.warns("clock"));
    branch
}

pub fn sign_in(browser: &Browser, login: &str) {
    browser.until_text("body", "Sign-in");
    browser.click("[name=login]");
    browser.press(&format!("{login}{}any{}", Browser::TAB, Browser::ENTER));
    browser.until_text("body", "Authorize");
    browser.click(".login-submit");
}

fn run(browser: &Browser, command: &str) {
    browser.press(&format!("{command}{}", Browser::ENTER));
}

#[track_caller]
fn until_on_screen(browser: &Browser, wanted: &str) {
    until_ok(&format!("{wanted:?} on the screen"), TIMEOUT, || {
        let screen = browser.text("#screen").replace('\u{a0}', " ");
        screen.contains(wanted).then_some(()).ok_or(screen)
    });
}

/// Asks the shell how wide its terminal is. `mark` tells this answer from earlier ones.
fn columns(browser: &Browser, mark: u32) -> u32 {
    run(browser, &format!("echo \"<$((0+{mark})):$(stty size | cut -d' ' -f2):\""));
    until_ok("the size", TIMEOUT, || {
        let screen = browser.text("#screen");
        let answer = screen.split(&format!("<{mark}:")).nth(1);
        answer.and_then(|rest| rest.split_once(':')?.0.parse().ok()).ok_or(screen.clone())
    })
}

#[test]
fn an_operator_signs_in_mends_a_broken_box_in_the_terminal_and_replays_it() {
    lab(|| {
        let (controller, switch) = Controller::main(&format!(
            "{}login: {{operators: true, record: true}}\n",
            noc_config()
        ));
        let _provider = Provider::start(&switch.host("server", 50));
        let branch = broken_branch(&controller.enroll("B1"));
        branch.crash("app", 4);
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));

        let browser = Browser::start(switch.host("laptop", 60), 1280, false);
        browser.open(&format!("{NOC_URL}/"));
        sign_in(&browser, "ann+noc");
        browser.until_text("#attention", "B1");
        browser.complaints();
        browser.click("#attention a.terminal");
        browser.until_text("#status", "connected");
        run(&browser, "echo uid=$(id -u) größe=$((6*7))");
        until_on_screen(&browser, "uid=0 größe=42");

        let wide = columns(&browser, 1);
        browser.resize(700);
        let mut mark = 1;
        until_ok("a narrower terminal", TIMEOUT, || {
            mark += 1;
            let narrow = columns(&browser, mark);
            (60..wide * 2 / 3).contains(&narrow).then_some(()).ok_or((wide, narrow))
        });

        browser.paste("echo pasted-$((1+1)) >/run/lab/mended");
        run(&browser, "");
        until("the pasted command", || read("mended") == "pasted-2\n");
        run(&browser, "busybox vi /run/lab/mended");
        until_on_screen(&browser, "/run/lab/mended 1/1");
        browser.take_picture("terminal");
        browser.press(&format!("A and edited{ESCAPE}"));
        until_on_screen(&browser, "- /run/lab/mended [Modified]");
        run(&browser, ":wq");
        until("the edit", || read("mended") == "pasted-2 and edited\n");

        // The recording reaches the controller while the login is still open.
        let id = crate::audited_logins::sessions(&controller)[0]["id"].as_str().unwrap().to_owned();
        until("the recording", || {
            controller.vsup(&format!("replay {id}")).out.contains("größe=42")
        });
        run(&browser, "echo last-$((2+2)); exit");
        browser.until_text("#status", "the shell has ended");
        assert_eq!(browser.complaints(), json!([]));
        until("its end", || controller.vsup(&format!("replay {id}")).out.contains("last-4"));

        browser.open(&format!("{NOC_URL}/sessions"));
        browser.until_text("#sessions", "ann@example.net");
        browser.until_text("#sessions", "192.0.2.60");
        browser.click("a.replay");
        browser.until_text("#status", " s of ");
        browser.click("#to-end");
        until_on_screen(&browser, "last-4");
        browser.take_picture("replay");
        assert_eq!(browser.complaints(), json!([]));

        browser.open(&format!("{NOC_URL}/terminal?name=B1"));
        browser.until_text("#status", "connected");
        controller.vsup("signout --user ann@example.net").succeeded();
        browser.until_text("#status", "the login has ended");
    });
}
