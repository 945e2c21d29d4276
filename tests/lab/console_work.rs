//! The console loses no work, and what it holds can be found.

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::bad_release::{event, hear};
use crate::console::{assert_is_sound, made_up_fleet};
use crate::rig::*;

const NAME: &str = "Birchbrook-001";

fn maintenance(name: &str, state: &str, seq: u64) {
    let sign = event(name, MAINTENANCE, state, seq);
    hear(&path("main/controller.yaml"), vec![(name.into(), sign, 0)]).unwrap();
}

fn operators_browser(controller: &Controller, width: u32) -> Browser {
    Browser::with_token(&Caller::new(controller, "noc --role operator"), width)
}

#[test]
fn a_note_outlasts_a_failed_submit_its_alarm_and_a_rename_and_the_page_stays_with_its_branch() {
    lab(|| {
        let (mut controller, _switch) = made_up_fleet("", 5);
        maintenance(NAME, "raised", 1);
        let browser = operators_browser(&controller, 1280);
        let note = || browser.value("document.querySelector('#note')?.value");
        browser.visit(&format!("branch?name={NAME}"));
        browser.click("#note");
        browser.press("half a ");
        maintenance(NAME, "cleared", 2);
        until("the form to go", || note().is_null());
        maintenance(NAME, "raised", 3);
        until("the note to be back", || note() == "half a ");

        controller.vsup(&format!("rename {NAME} Moved")).succeeded();
        controller.enroll(NAME);
        maintenance(NAME, "raised", 1);
        browser.until_text("h1", "Moved");
        browser.until_text(".changed", &format!("“{NAME}” has been renamed"));
        controller.end(SIGKILL);
        browser.click("#note");
        browser.press(&format!("thought{}", Browser::ENTER));
        browser.until_text(".failure", "did not answer");
        assert_eq!(note(), "half a thought");
        controller.start();
        until("the console", || {
            browser.value("document.querySelector('#lost').hidden") == true
                && controller.host.sh("ss -Hltn").contains(":8471 ")
        });
        browser.submit("#ack");
        browser.until_text(".ack", "half a thought");
        assert_eq!(note(), "");
        assert!(controller.until_listed(NAME, |_| true)["ack"].is_null());

        browser.submit("#ack");
        until("the second order", || {
            controller.vsup("audit Moved").out.matches("acknowledged").count() == 2
        });
        browser.until_text(".ack", "half a thought");

        controller.vsup("replace Moved --chassis-id SN-NEW").succeeded();
        browser.until_text("main", "The chassis id has changed from “SN-100001”");
    });
}

#[test]
fn without_scripts_a_failed_submit_shows_the_note_and_a_second_clear_is_no_failure() {
    lab(|| {
        let (controller, _switch) = made_up_fleet("", 5);
        maintenance(NAME, "raised", 1);
        let token = Caller::new(&controller, "noc --role operator").token;
        let post = |page: &str, form: &str| {
            let options =
                ["--oauth2-bearer", &token, "-H", "Sec-Fetch-Site: same-origin", "-d", form];
            Visitor::new(controller.host).send(&format!("{LOCAL_URL}/{page}?name={NAME}"), &options)
        };
        assert_eq!(
            [(); 2].map(|()| post("clear", &format!("alarm={MAINTENANCE}")).status),
            [303; 2]
        );
        let failed = post("ack", "note=half+a+thought");
        assert!(failed.status == 409 && failed.page.contains("half a thought"), "{failed:?}");
    });
}

#[test]
fn the_form_shows_what_the_list_applies_and_its_menus_hold_every_customer() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let customer = |n: usize| if n == 1 { "Tiny" } else { "Big" };
        let rows = (1..=500).map(|n| format!("B{n},SN-B{n},{},City {}\n", customer(n), n % 250));
        write(
            "all.csv",
            format!("branch,chassis_id,label_customer,label_city\n{}", String::from_iter(rows)),
        );
        controller.vsup("enroll --csv /run/lab/all.csv --out /run/lab/out").succeeded();
        let browser = operators_browser(&controller, 1280);
        let menu = "select[name='label.customer']";
        let chosen = || browser.value(&format!("document.querySelector(\"{menu}\").value"));
        let choose = |customer: &str, count: &str| {
            browser.click(&format!("{menu} option[value={customer}]"));
            browser.click("#filter");
            browser.until_text("h1", count);
        };
        browser.visit("");
        choose("Tiny", "1 branch of 500");
        choose("Big", "499 branches of 500");
        browser.back();
        browser.until_text("h1", "1 branch of 500");
        until("the form to be as the list", || chosen() == "Tiny");
        let json = browser
            .value("fetch(document.querySelector('footer a').href).then(answer => answer.json())");
        assert_eq!((&json[0]["branch"], &json[1]), (&json!("B1"), &json!(null)));

        browser.click(&format!("{menu} option[value=Big]"));
        controller.vsup("enroll New --chassis-id SN-New --label customer=Newcomer").succeeded();
        browser.until_text(menu, "Newcomer");
        assert_eq!(chosen(), "Big");
    });
}

#[test]
fn a_phone_shows_whole_menus_the_view_its_count_and_exact_times_and_no_banner_hides_the_focus() {
    lab(|| {
        let (mut controller, _switch) = made_up_fleet("", 500);
        let browser = operators_browser(&controller, 390);
        browser.visit("?state=not-rescuable&label=customer%3DSample+Retail");
        let view = browser.text("#view");
        assert!(
            view.contains("could not be rescued") && view.contains("customer=Sample Retail"),
            "{view}"
        );
        assert_eq!(browser.text("h1"), "1 branch of 500");
        let fits = "menu => { const pen = document.createElement('canvas').getContext('2d');
            pen.font = getComputedStyle(menu).font; return pen.measureText(menu.selectedOptions[0].text).width + 50 < menu.offsetWidth }";
        assert_eq!(
            browser.value(&format!("[...document.querySelectorAll('select')].every({fits})")),
            true
        );
        let seen = controller.until_listed("Maplebridge-007", |_| true)["last_seen"].take();
        assert!(browser.text(".seen").contains(&seen.as_str().unwrap()[11..19]), "{seen}");
        browser.take_picture("filtered-390");
        assert_is_sound(&browser, 390);

        browser.visit("?state=rescuable");
        browser.click("#q");
        let tabs = (1..).take(10).find(|_| {
            browser.press(Browser::TAB);
            browser.value("document.activeElement.id") == "next"
        });
        assert!(tabs.is_some());
        browser.press(Browser::ENTER);
        browser.until_text("#pages", "51 to 100");

        browser.value("(link => { link.focus(); link.scrollIntoView() })(document.querySelectorAll('.name')[20])");
        controller.end(SIGKILL);
        browser.until_text("#lost", "Lost the controller");
        let is_clear = "document.activeElement.getBoundingClientRect().top >= document.querySelector('#lost').getBoundingClientRect().bottom";
        assert_eq!(browser.value(is_clear), true);
        browser.value("document.querySelectorAll('.name')[19].focus()");
        assert_eq!(browser.value(is_clear), true);
    });
}

#[test]
fn the_audit_log_is_searched_and_paged_and_leads_to_revoked_and_renamed_branches() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        for command in [
            "enroll Gone --chassis-id 1",
            "revoke Gone",
            "enroll Old --chassis-id 2",
            "rename Old New",
        ] {
            controller.vsup(command).succeeded();
        }
        controller.enroll_many(250);
        let link = |page: &str, after: &str| {
            let rest = page.split_once(after).unwrap_or_else(|| panic!("{after}: {page}")).1;
            let link = rest.split_once("href=\"").unwrap().1.split('"').next().unwrap();
            controller.web(&format!("/'{}'", link.replace("&#38;", "&")))
        };
        let first = controller.web("/audit");
        assert!(!first.contains("revoked;") && link(&first, "id=\"earlier\"").contains("revoked;"));
        let found = controller.web("/audit?q=revoked+gone");
        assert_eq!(found.matches("<tr><td").count(), 1);
        assert!(link(&controller.web("/?q=gone"), "id=\"revoked\"").contains(">Gone</a>"));
        controller.vsup("enroll Gone --chassis-id 3").succeeded();
        assert!(link(&found, "<tr><td").contains("Its keys ended"));
        for page in [
            link(&controller.web("/audit?q=enrolled+old"), "<tr><td"),
            controller.web("/branch?name=Old"),
        ] {
            assert!(page.contains("<h1>New</h1>"), "{page}");
        }
        assert_eq!(controller.vsup("audit --search revoked").succeeded().lines().count(), 2);
    });
}

#[test]
fn an_exact_address_comes_first_a_long_search_works_and_the_csv_hides_no_formula() {
    lab(|| {
        let (controller, _switch) = made_up_fleet("", 200);
        let first = |query: &str| {
            let page = controller.web(&format!("/?q={query}"));
            page.split("class=\"name\" href=\"branch?name=")
                .nth(1)
                .unwrap()
                .split('"')
                .next()
                .unwrap()
                .to_owned()
        };
        controller.vsup(&format!("rename {NAME} Zzz")).succeeded();
        assert_eq!(first("10.255.64.1"), "Zzz");
        assert_eq!(
            first("it+has+missed+3+check-ins,+due+every+15m+sample+retail"),
            "Maplebridge-007"
        );
        assert!(
            controller
                .web(&format!("/?q={}", "zzz+".repeat(200)))
                .contains("Only the first 32 words")
        );

        controller.vsup("enroll Zzz --label region=x;=1+1;y").succeeded();
        let sheet = controller.web("/branches.csv?q=zzz");
        assert!(
            sheet.contains("1+1") && sheet.split(';').all(|cell| !cell.starts_with('=')),
            "{sheet}"
        );
        write("back.csv", sheet);
        assert!(
            controller.vsup("enroll --csv /run/lab/back.csv --dry-run").out.contains("1 unchanged")
        );
    });
}
