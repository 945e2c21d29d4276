//! The console's pages, with a large fleet.

use std::time::Duration;

use crate::crowd;
use crate::rig::{CONFIG, PROJECT, Rig, VSUP};
use crate::shell::{sh, until};
use crate::strongswan::{self, FAR};
use crate::table::{Table, figure, median_ms, verdict};

const PAGES: [(&str, &str); 6] = [
    ("the first screen", ""),
    ("a search", "?q=willow+bank+49"),
    ("three filters", "?state=rescuable&label=region%3Dnorth&version=0.1.0"),
    ("sorted by version, page 900", "?sort=-version&page=900"),
    ("one branch", "branch?name=Hazelgate-060"),
    ("the audit log", "audit"),
];

pub fn each_page(rig: &Rig, table: &mut Table) {
    rig.write("vsup.yaml", format!("{}check_in: 15m\n", crowd::SETTINGS));
    sh(&format!(
        "{PROJECT}/tests/demo/make-up-fleet {VSUP} {CONFIG} /var/lib/vsup-controller 50000"
    ));
    // Rotate every key, so that the audit log has an entry for each branch.
    sh(&format!("{VSUP} controller rotate --all --config {CONFIG}"));
    strongswan::wire();
    crowd::start_controller();
    until("the console", || crowd::controller_log().contains("is controller"));
    for (name, page) in PAGES {
        let get = |_| {
            let measures = "%{time_total} %{size_download}";
            let said = sh(&format!(
                "{FAR} curl -sSf --noproxy '*' -o /dev/null -w '{measures}' 'http://127.0.0.1:8471/{page}'"
            ));
            let (seconds, bytes) = said.split_once(' ').unwrap();
            (
                Duration::from_secs_f64(seconds.parse().unwrap()),
                bytes.parse::<f64>().unwrap() / 1000.,
            )
        };
        let (times, sizes): (Vec<_>, Vec<_>) = (0..21).map(get).unzip();
        let time = median_ms(times);
        let size = sizes[0];
        let measure = format!("The console at 50,000, {name}, median ms");
        let verdict = verdict("under 100 ms and 200 kB", time < 100. && size < 200.);
        table.row([&measure, &figure(time), &format!("{} kB", figure(size)), "", &verdict]);
    }
}
