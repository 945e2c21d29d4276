//! The console, in a real browser and behind the proxy that the manual shows.

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::rig::*;

const PROXY: &str = "web_proxy: {user_header: X-Remote-User, hosts: [noc.example.net]}\n";
const HOSTILE: &str = "<img/src=x/onerror=document.title=1>\"'&amp;{{7*7}}\u{202e}";
const AS_SHOWN: &str = "<img/src=x/onerror=document.title=1>\"'&amp;{{7*7}}\\u{202e}";

pub fn made_up_fleet(more: &str, count: usize) -> (Controller, Switch) {
    let switch = Switch::new();
    let mut controller = Controller::new(
        switch.host("main", 1),
        &format!("{}check_in: 15m\n{more}", Controller::MAIN),
    );
    crate::made_up_fleet::make_up(&path("main/controller.yaml"), count).unwrap();
    controller.start();
    (controller, switch)
}

/// Starts nginx with the manual's `location` block, but without the manual's TLS.
fn start_proxy(host: &Host) -> Process {
    let manual = shipped("docs/console.md");
    let location = manual.split_once("    location ").unwrap().1.split_once("}\n}").unwrap().0;
    let location = location.replace("/etc/nginx/noc.htpasswd", "/run/lab/htpasswd");
    write("htpasswd", format!("noc:{}", sh("openssl passwd -apr1 lab")));
    let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary: String =
        kinds.map(|kind| format!("{kind}_temp_path /run/lab/nginx-{kind};")).concat();
    let config = format!(
        "daemon off; user www-data; pid /run/lab/nginx.pid; events {{}}
         http {{ access_log off; {temporary} server {{ listen 127.0.0.1:8080; location {location} }} }} }}"
    );
    let mut nginx = host.command("nginx");
    let nginx = Process::start(
        "nginx",
        nginx.args(["-e", "stderr", "-c"]).arg(write("nginx.conf", config)),
    );
    until("the proxy", || host.sh("ss -Hltn").contains(":8080 "));
    nginx
}

#[track_caller]
pub fn assert_is_sound(browser: &Browser, width: u32) {
    assert_eq!(browser.value(&format!("document.documentElement.scrollWidth <= {width}")), true);
    assert_eq!(browser.value("document.querySelectorAll('main img').length"), 0);
    assert_eq!(browser.complaints(), json!([]));
}

fn an_operator_handles_one_branch_among_5000(width: u32, is_dark: bool) {
    let (mut controller, _switch) = made_up_fleet(&format!("{PROXY}{}", operator_login()), 4999);
    let name = format!("Needle{HOSTILE}");
    let enroll = format!("enroll {name} --chassis-id {HOSTILE} --label customer={HOSTILE}");
    let config = "restart: {delay: 20ms, max_delay: 200ms}\nmaintenance: {send_output: true, recover_after: 1s}
services:\n  app: {command: test -e /run/lab/mended && exec sleep 600; cat /run/lab/words; exit 3}";
    write("words", format!("no such device {HOSTILE}\n"));
    let _branch = Branch::with_snapshot(config, &controller.vsup(&enroll).succeeded());
    let _proxy = start_proxy(&controller.host);
    let browser = Browser::start(controller.host, width, is_dark);
    browser.open("http://noc:lab@127.0.0.1:8080/vsup/icon.svg");
    browser.open("http://127.0.0.1:8080/vsup/");
    browser.complaints();
    browser.until_text("#attention", "Needle");
    browser.until_text("#not-rescuable", "22 could not be rescued tonight");
    browser.until_text("#pages", "1 to 50 of 5,000");
    let is_bright =
        browser.value("getComputedStyle(document.body).backgroundColor.slice(4, 7) > 200");
    assert_eq!(is_bright, !is_dark);
    browser.take_picture(&format!("overview-{width}"));
    assert_is_sound(&browser, width);

    browser.press(&format!("/needle ONERROR{}", Browser::ENTER));
    browser.until_text("#pages", "1 to 1 of 1");
    assert!(browser.value("location.search").as_str().unwrap().starts_with("?q=needle+ONERROR"));
    assert_eq!(browser.text(".name"), format!("Needle{AS_SHOWN}"));
    assert_is_sound(&browser, width);
    browser.click(".name");
    browser.until_text(".alarm", "the last: app, exit 3");
    browser.until_text(".alarm .output", &format!("no such device {AS_SHOWN}"));
    browser.until_text("#details", "UDP, from 192.0.2.100");

    browser.click("#copy-ssh");
    browser.until_text("#copy-ssh", "Copied");
    let command = browser.value("navigator.clipboard.readText()");
    let config = "export VSUP_CONFIG=/run/lab/main/controller.yaml";
    assert_eq!(
        controller.host.sh(&format!("{config}; {} {OPERATOR} id -u", command.as_str().unwrap())),
        "0\n"
    );

    browser.click("#note");
    browser.press("on it ");
    let time = browser.value("document.body.dataset.time");
    until("an update", || browser.value("document.body.dataset.time") != time);
    browser.press(&format!("<b>{}{}", Browser::TAB, Browser::ENTER));
    browser.until_text(".ack", "Acknowledged by noc, in the console");
    browser.until_text(".ack", "on it <b>");
    until("the entry", || controller.vsup("audit -n 1").out.contains("noc, in the console"));
    browser.take_picture(&format!("branch-{width}"));
    assert_is_sound(&browser, width);

    browser.value("window.wasNotReloaded = true");
    write("mended", "");
    browser.until_text("#history", "cleared branch-in-maintenance-mode");
    assert_eq!(
        (browser.text(".alarm"), browser.value("window.wasNotReloaded")),
        (String::new(), json!(true))
    );

    browser.open("http://127.0.0.1:8080/vsup/?sort=name");
    let row = "document.querySelectorAll('.name')[30]";
    browser.value(&format!("(window.row = {row}).focus()"));
    let place = || {
        browser.value(
            "[document.activeElement === row, Math.round(row.getBoundingClientRect().top / 4)]",
        )
    };
    let before = place();
    controller.enroll("AAA");
    browser.until_text("#list", "AAA");
    assert_eq!(place(), before);

    controller.end(SIGKILL);
    browser.until_text("#lost", "Lost the controller");
    assert_eq!(
        browser.value("document.querySelector('#lost').getBoundingClientRect().height > 0"),
        true
    );
    controller.start();
    until("the notice to go", || browser.value("document.querySelector('#lost').hidden") == true);
    browser.open("http://127.0.0.1:8080/vsup/branch?name=Hazelgate-060");
    browser.until_text(".legend", "reached a shell");
    browser.click("#summon button");
    browser.until_text("#login", "It is summoned");
    browser.take_picture(&format!("healthy-{width}"));
}

#[test]
fn on_a_desktop() {
    lab(|| an_operator_handles_one_branch_among_5000(1280, false));
}

#[test]
fn on_a_phone_in_the_dark() {
    lab(|| an_operator_handles_one_branch_among_5000(360, true));
}

#[test]
fn only_a_user_whom_the_proxy_names_can_act_and_only_from_the_console() {
    lab(|| {
        let (mut controller, _switch) = made_up_fleet("web: 0.0.0.0:8471\n", 20);
        let post = |from: &Host, address: &str, headers: &[&str]| {
            let headers: String = headers.iter().map(|header| format!(" -H '{header}'")).collect();
            let url = format!("http://{address}:8471/clear?name=Maplebridge-007");
            from.sh(&format!("curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' -d alarm=branch-silent{headers} {url}"))
        };
        let user = "X-Remote-User: noc";
        let own = "Sec-Fetch-Site: same-origin";
        let main = controller.host;
        assert_eq!(post(&main, "127.0.0.1", &[user, own]), "403");
        assert!(!controller.web("/branch?name=Maplebridge-007").contains("<form"));
        controller.end(SIGKILL);
        controller
            .configure(&format!("{}check_in: 15m\nweb: 0.0.0.0:8471\n{PROXY}", Controller::MAIN));
        controller.start();
        assert_eq!(post(&Host::BRANCH, "192.0.2.1", &[user, own]), "401");
        for headers in [
            &[own][..],
            &[user],
            &[user, "X-Remote-User: other", own],
            &[user, "Sec-Fetch-Site: same-site"],
            &[user, "Origin: http://evil.example.net"],
        ] {
            assert_eq!(post(&main, "127.0.0.1", headers), "403", "{headers:?}");
        }
        assert_eq!(post(&main, "127.0.0.1", &[user, own, "Host: evil.example.net"]), "401");
        assert_eq!(controller.branches()[0]["alarms"], json!(["branch-silent"]));
        let named = [user, "Host: noc.example.net", "Origin: https://noc.example.net"];
        assert_eq!([(); 2].map(|()| post(&main, "127.0.0.1", &named)), ["303", "303"]);
        let policy = main.sh("curl -sI --noproxy '*' 127.0.0.1:8471");
        assert!(policy.contains("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
    });
}

#[test]
fn the_url_filters_sorts_and_pages_and_the_csv_follows_it() {
    lab(|| {
        let (controller, _switch) = made_up_fleet("", 120);
        let get = |page: &str| {
            controller.host.sh(&format!("curl -s --noproxy '*' 'http://127.0.0.1:8471/{page}'"))
        };
        let names = |query: &str| -> Vec<String> {
            let page = get(&format!("?{query}"));
            let links = page.split("class=\"name\" href=\"branch?name=").skip(1);
            links.map(|link| link.split('"').next().unwrap().to_owned()).collect()
        };
        let all: Vec<_> =
            (1..=3).flat_map(|page| names(&format!("sort=-address&page={page}"))).collect();
        assert!(
            all.iter()
                .map(|name| name[name.len() - 3..].parse::<u32>().unwrap())
                .eq((1..=120).rev())
        );
        assert_eq!(names("state=not-rescuable"), ["Maplebridge-007", "Rowanhill-020"]);
        assert_eq!(names("state=unproven&q=sn-100061"), ["Larchhaven-061"]);
        let query = "label=region%3Dnorth&label=customer%3DExample+Bank&version=0.0.9&sort=address";
        assert_eq!(names(query), ["Elmbrook-036", "Larchfield-072", "Rowanford-108"]);
        let sheet = get(&format!("branches.csv?{query}"));
        assert_eq!(sheet.lines().count(), 4);
        assert!(
            sheet.contains("\n\"Elmbrook-036\",\"SN-100036\",\"=\"\"10.255.64.36\"\"\""),
            "{sheet}"
        );
        write("back.csv", sheet);
        assert!(
            controller.vsup("enroll --csv /run/lab/back.csv --dry-run").out.contains("3 unchanged")
        );

        for (page, advice) in [
            ("?q=nothing", "reset the filters"),
            ("?state=typo", "Start again from the list"),
            ("branch?name=gone", "Search for its chassis id"),
            ("audit", "enrolled: chassis"),
        ] {
            controller.enroll("AUDITED");
            assert!(get(page).contains(advice), "{page}");
        }
    });
}

#[test]
fn ports_that_are_taken_at_the_start_are_used_once_they_are_free() {
    lab(|| {
        let host = Switch::new().host("main", 1);
        let taken = host.within(|| {
            (
                std::net::TcpListener::bind("127.0.0.1:8471").unwrap(),
                std::net::UdpSocket::bind("[::]:8470").unwrap(),
            )
        });
        let config = format!("{}check_in: 1h\npeers: [192.0.2.2]\n", Controller::MAIN);
        let controller = Controller::started(host, &config);
        let warnings = || controller.vsup("branches").err;
        until("both warnings", || {
            ["no web page", "UDP port 8470"].iter().all(|warning| warnings().contains(warning))
        });
        drop(taken);
        until("no warning", || warnings().is_empty());
        assert_eq!(controller.web("/branches.json"), "[]");
    });
}
