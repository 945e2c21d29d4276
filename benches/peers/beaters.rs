//! The heartbeats of many branches, all played by one thread.

use std::collections::VecDeque;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use vsup_model::heartbeat::{Beat, Cookie, Key};
use vsup_model::offer::OfferTag;
use vsup_model::time::Interval;

pub const EVERY: Duration = Duration::from_secs(60);
/// As on a branch, the next controller is tried after this long.
const HEAD_START: Duration = Duration::from_millis(500);
/// How long after a beat its socket is first read.
const FIRST_LOOK: Duration = Duration::from_millis(20);
const MOST_TRIES: u8 = 8;

#[derive(Default)]
pub struct Controls {
    /// The first so many branches send nothing.
    pub muted: AtomicUsize,
    pub is_over: AtomicBool,
    pub counted: AtomicU64,
}

struct Branch {
    key: Key,
    controller: usize,
    cookie: Cookie,
    offer: OfferTag,
}

/// A beat that awaits its answer. As on a branch, it has a socket to itself.
struct Flight {
    branch: usize,
    tries: u8,
    socket: UdpSocket,
    sealed: Vec<u8>,
    since: Instant,
}

struct Player<'a> {
    controllers: &'a [SocketAddr],
    controls: &'a Controls,
    branches: Vec<Branch>,
    spare: Vec<UdpSocket>,
    fresh: VecDeque<Flight>,
    late: VecDeque<Flight>,
}

/// Has each of `keys` beat once in [`EVERY`], until `controls` says that it is over.
pub fn play(keys: Vec<Key>, controllers: &[SocketAddr], controls: &Controls) {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let branch = |(number, key)| Branch {
        key,
        controller: number % controllers.len(),
        cookie: Cookie::default(),
        offer: OfferTag::default(),
    };
    let branches: Vec<_> = keys.into_iter().enumerate().map(branch).collect();
    let count = branches.len();
    let mut player = Player {
        controllers,
        controls,
        branches,
        spare: Vec::new(),
        fresh: VecDeque::new(),
        late: VecDeque::new(),
    };
    let most_in_flight = most_files as usize / 2;
    let began = Instant::now();
    let mut sent = 0;
    while !controls.is_over.load(Relaxed) {
        let due = (began.elapsed().div_duration_f64(EVERY) * count as f64) as usize;
        while sent < due && player.fresh.len() + player.late.len() < most_in_flight {
            if sent % count >= controls.muted.load(Relaxed) {
                player.send(sent % count, 1);
            }
            sent += 1;
        }
        player.read_answers();
        sleep(Duration::from_millis(1));
    }
}

impl Player<'_> {
    fn send(&mut self, number: usize, tries: u8) {
        let socket = self.spare.pop().unwrap_or_else(|| {
            let socket = UdpSocket::bind("192.0.2.2:0").unwrap();
            socket.set_nonblocking(true).unwrap();
            socket
        });
        let Branch { key, controller, cookie, offer } = &self.branches[number];
        let beat = Beat {
            every: Interval(EVERY),
            is_healthy: true,
            wants_check_in: false,
            failing_step: None,
            offer: *offer,
            cookie: *cookie,
        };
        let sealed = key.seal_beat(&beat).unwrap();
        let _ = socket.send_to(&sealed, self.controllers[*controller]);
        self.fresh.push_back(Flight {
            branch: number,
            tries,
            socket,
            sealed,
            since: Instant::now(),
        });
    }

    fn read_answers(&mut self) {
        let now = Instant::now();
        while let Some(flight) = self.fresh.pop_front_if(|flight| now > flight.since + FIRST_LOOK) {
            let unanswered = self.read(flight);
            self.late.extend(unanswered);
        }
        while let Some(flight) = self.late.pop_front_if(|flight| now > flight.since + HEAD_START) {
            if let Some(Flight { branch, tries, socket, .. }) = self.read(flight) {
                self.spare.push(socket);
                let controller = &mut self.branches[branch].controller;
                let step = 1 + branch / self.controllers.len() % (self.controllers.len() - 1);
                *controller = (*controller + step) % self.controllers.len();
                self.try_again(branch, tries);
            }
        }
    }

    /// Takes the answer, or returns the flight if it has none.
    fn read(&mut self, flight: Flight) -> Option<Flight> {
        let branch = &mut self.branches[flight.branch];
        let mut buffer = [0; 128];
        let answer = loop {
            let Ok(length) = flight.socket.recv(&mut buffer) else { return Some(flight) };
            if let Some(answer) = branch.key.open_answer(&flight.sealed, &buffer[..length]) {
                break answer;
            }
        };
        branch.cookie = answer.cookie;
        branch.offer = answer.offer;
        self.spare.push(flight.socket);
        match answer.advice {
            Some(_) => _ = self.controls.counted.fetch_add(1, Relaxed),
            None => self.try_again(flight.branch, flight.tries),
        }
        None
    }

    fn try_again(&mut self, branch: usize, tries: u8) {
        if tries < MOST_TRIES {
            self.send(branch, tries + 1);
        }
    }
}
