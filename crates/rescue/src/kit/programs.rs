//! Chooses whether charon, sshd and the DHCP client are the box's own or the kit's.
//!
//! Each rescue starts with the box's programs. Once one of them fails, every program that the rescue
//! starts is the kit's, until the tunnel is closed for good.

use std::cell::RefCell;
use std::fmt::Display;

use tokio::sync::watch;

use super::Kit;

#[derive(Default)]
pub struct Programs {
    spare: RefCell<Option<Kit>>,
    choice: watch::Sender<Choice>,
}

#[derive(Clone, Default, PartialEq, Eq)]
enum Choice {
    #[default]
    Box,
    /// The kit, because the box's programs have failed in this way.
    Fallback(Kit, String),
    /// A new kit during its drill, or the kit of an initramfs. There is nothing to fall back on.
    Only(Kit),
}

impl Programs {
    /// The kit to run programs from now. `None` means the box's own programs.
    pub fn kit(&self) -> Option<Kit> {
        match &*self.choice.borrow() {
            Choice::Box => None,
            Choice::Fallback(kit, _) | Choice::Only(kit) => Some(kit.clone()),
        }
    }

    /// The kit that is there to fall back on.
    pub fn spare(&self) -> Option<Kit> {
        self.spare.borrow().clone()
    }

    pub fn set_spare(&self, kit: Option<Kit>) {
        self.spare.replace(kit);
    }

    pub fn can_fall_back(&self) -> bool {
        self.spare.borrow().is_some() && *self.choice.borrow() == Choice::Box
    }

    /// Switches to the kit, if there is one and it is not in use yet. Returns whether it did.
    pub fn fall_back(&self, why: impl Display) -> bool {
        let Some(kit) = self.spare().filter(|_| self.can_fall_back()) else { return false };
        self.choice.send_replace(Choice::Fallback(kit, format!("{why:#}")));
        true
    }

    pub fn why_on_kit(&self) -> Option<String> {
        let Choice::Fallback(_, why) = &*self.choice.borrow() else { return None };
        Some(why.clone())
    }

    /// Gives the box's own programs another try.
    pub fn end_fallback(&self) {
        if self.why_on_kit().is_some() {
            self.choice.send_replace(Choice::Box);
        }
    }

    /// Runs everything from `kit`, until this is called with `None`.
    pub fn insist_on(&self, kit: Option<Kit>) {
        let wanted = match (kit, &*self.choice.borrow()) {
            (Some(kit), _) => Choice::Only(kit),
            (None, Choice::Only(_)) => Choice::Box,
            (None, Choice::Box | Choice::Fallback(..)) => return,
        };
        self.choice.send_if_modified(|choice| std::mem::replace(choice, wanted.clone()) != wanted);
    }

    /// Waits until the choice is another than it was when this was called.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut choice = self.choice.subscribe();
        async move {
            let _ = choice.changed().await;
        }
    }
}
