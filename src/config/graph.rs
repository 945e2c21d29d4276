//! Orders services by what they need.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::service::Service;
use super::yaml::Mistake;

/// Keeps the order of the file wherever `needs` allows it.
pub fn in_start_order(services: Vec<Service>) -> Result<Vec<Arc<Service>>, Mistake> {
    let services: Vec<Arc<Service>> = services.into_iter().map(Arc::new).collect();
    let mut sorter = Sorter {
        by_name: services.iter().map(|service| (&*service.name, service)).collect(),
        seen: HashSet::new(),
        trail: Vec::new(),
        order: Vec::with_capacity(services.len()),
    };
    for service in &services {
        sorter.place(service)?;
    }
    Ok(sorter.order)
}

struct Sorter<'a> {
    by_name: HashMap<&'a str, &'a Arc<Service>>,
    seen: HashSet<&'a str>,
    /// The services whose needs are still being placed.
    trail: Vec<&'a str>,
    order: Vec<Arc<Service>>,
}

impl<'a> Sorter<'a> {
    fn place(&mut self, service: &'a Arc<Service>) -> Result<(), Mistake> {
        let name = &*service.name;
        let mistake = |problem: String| Mistake::new(problem).at("needs").at(name);
        if let Some(start) = self.trail.iter().position(|other| *other == name) {
            let cycle = self.trail[start..].join(" -> ");
            return Err(mistake(format!("{cycle} -> {name} is a cycle; remove one need")));
        }
        if !self.seen.insert(name) {
            return Ok(());
        }
        self.trail.push(name);
        for need in &service.needs {
            let unknown = || mistake(format!("there is no service `{need}`; add it or drop it"));
            self.place(self.by_name.get(&**need).copied().ok_or_else(unknown)?)?;
        }
        self.trail.pop();
        self.order.push(service.clone());
        Ok(())
    }
}
