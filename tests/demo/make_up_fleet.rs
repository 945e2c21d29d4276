//! `make_up_fleet CONFIG COUNT` fills an empty controller with made-up branches, and breaks some
//! with a made-up release.

#[path = "../support/bad_release.rs"]
mod bad_release;
#[path = "../support/made_up_fleet.rs"]
mod made_up_fleet;

fn main() -> anyhow::Result<()> {
    let [_, config, count] = &*Vec::from_iter(std::env::args()) else {
        anyhow::bail!("usage: make_up_fleet CONFIG COUNT");
    };
    let count = count.parse()?;
    made_up_fleet::make_up(config.as_ref(), count)?;
    bad_release::roll_out(config.as_ref(), count * 3 / 50).map(drop)
}
