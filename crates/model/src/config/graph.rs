//! Sorts services into start order, according to their `needs` and `after` keys.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::service::Service;
use super::yaml::Mistake;

/// Sorts the services so that each comes after those that its `needs` and `after` name, and
/// otherwise keeps the config's order. Fails on a cycle or an unknown name.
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
    /// The names of the services whose dependencies are being sorted now, each depending on the
    /// next. Meeting one of these names again means that there is a cycle.
    trail: Vec<&'a str>,
    order: Vec<Arc<Service>>,
}

impl<'a> Sorter<'a> {
    fn place(&mut self, service: &'a Arc<Service>) -> Result<(), Mistake> {
        let name = &*service.name;
        if !self.seen.insert(name) {
            return Ok(());
        }
        self.trail.push(name);
        for (key, earlier) in [("needs", &service.needs), ("after", &service.after)] {
            let mistake = |problem: String| Mistake::new(problem).at(key).at(name);
            for other in earlier {
                if let Some(start) = self.trail.iter().position(|waiting| *waiting == &**other) {
                    let cycle = self.trail[start..].join(" -> ");
                    return Err(mistake(format!("{cycle} -> {other} is a cycle; remove one link")));
                }
                let unknown =
                    || mistake(format!("there is no service `{other}`; add it or drop it"));
                self.place(self.by_name.get(&**other).copied().ok_or_else(unknown)?)?;
            }
        }
        self.trail.pop();
        self.order.push(service.clone());
        Ok(())
    }
}
