//! A service's `limits` key: resource limits for each of its processes, and cgroup limits for all
//! of its processes together.

use std::str::FromStr;

use nix::sys::resource::Resource;
use serde::Deserialize;

use super::yaml::{Entries, Mistake};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub per_process: Vec<(Resource, Amount)>,
    pub per_tree: Vec<(TreeLimit, Amount)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TreeLimit {
    MemoryBytes,
    Pids,
    CpuPercent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Unlimited,
    Of(u64),
}

impl FromStr for Amount {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if matches!(text, "unlimited" | "infinity" | "max") {
            return Ok(Self::Unlimited);
        }
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let number = text.strip_suffix(unit).and_then(|digits| digits.parse::<u64>().ok());
        let shift = match unit.trim().to_ascii_uppercase().as_str() {
            "" => Some(0),
            "K" | "KB" | "KIB" => Some(10),
            "M" | "MB" | "MIB" => Some(20),
            "G" | "GB" | "GIB" => Some(30),
            _ => None,
        };
        number
            .zip(shift)
            .and_then(|(number, shift)| number.checked_mul(1 << shift))
            .map(Self::Of)
            .ok_or_else(|| format!("`{text}` is not an amount; write 4096, 512M or unlimited"))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitKey {
    Nofile,
    Nproc,
    Core,
    Memlock,
    Stack,
    Fsize,
    As,
    Rtprio,
    Memory,
    Pids,
    Cpu,
}

impl Limits {
    pub fn validate(file: Entries<LimitKey, String>) -> Result<Self, Mistake> {
        let mut per_process = Vec::new();
        let mut per_tree = Vec::new();
        for (key, text) in file.0 {
            let amount = || text.parse::<Amount>().map_err(Mistake::new);
            match key {
                LimitKey::Nofile => per_process.push((Resource::RLIMIT_NOFILE, amount()?)),
                LimitKey::Nproc => per_process.push((Resource::RLIMIT_NPROC, amount()?)),
                LimitKey::Core => per_process.push((Resource::RLIMIT_CORE, amount()?)),
                LimitKey::Memlock => per_process.push((Resource::RLIMIT_MEMLOCK, amount()?)),
                LimitKey::Stack => per_process.push((Resource::RLIMIT_STACK, amount()?)),
                LimitKey::Fsize => per_process.push((Resource::RLIMIT_FSIZE, amount()?)),
                LimitKey::As => per_process.push((Resource::RLIMIT_AS, amount()?)),
                LimitKey::Rtprio => per_process.push((Resource::RLIMIT_RTPRIO, amount()?)),
                LimitKey::Memory => per_tree.push((TreeLimit::MemoryBytes, amount()?)),
                LimitKey::Pids => per_tree.push((TreeLimit::Pids, amount()?)),
                LimitKey::Cpu => per_tree.push((TreeLimit::CpuPercent, percentage(&text)?)),
            }
        }
        Ok(Self { per_process, per_tree })
    }
}

pub fn bytes(text: &str) -> Result<u64, Mistake> {
    match text.parse() {
        Ok(Amount::Of(bytes)) => Ok(bytes),
        Ok(Amount::Unlimited) | Err(_) => Err(Mistake::new("write a size, such as 256M")),
    }
}

fn percentage(text: &str) -> Result<Amount, Mistake> {
    match text.strip_suffix('%').and_then(|digits| digits.parse().ok()) {
        Some(percent @ 1..=1_000_000) => Ok(Amount::Of(percent)),
        _ => Err(Mistake::new("write a share of one CPU, such as 50%").at("cpu")),
    }
}
