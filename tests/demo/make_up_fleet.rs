//! `make_up_fleet CONFIG COUNT` fills an empty controller with made-up branches.

#[path = "../support/made_up_fleet.rs"]
mod made_up_fleet;

fn main() -> anyhow::Result<()> {
    let [_, config, count] = &*Vec::from_iter(std::env::args()) else {
        anyhow::bail!("usage: make_up_fleet CONFIG COUNT");
    };
    made_up_fleet::make_up(config.as_ref(), count.parse()?)
}
