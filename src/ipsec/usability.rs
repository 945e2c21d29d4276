//! Asks the installed strongSwan whether it can use a snapshot, by loading it into a charon that
//! calls nobody.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::charon::{self, Charon, ConfigDir, EspIn, Profile};
use super::settings::Section;
use super::swanctl::{REQID, Secrets, Swanctl};
use super::vici::Vici;
use super::xfrm;
use crate::config::{Esp, Tunnel};
use crate::model::snapshot::{Credential, Proposal, Snapshot};
use crate::net::namespace::{self, Namespace};
use crate::process::{Launch, Reaper};
use crate::wan::netlink::Table;

const TABLE: Table = Table { id: 8479, priority: 214 };

#[derive(Default)]
pub struct Findings {
    /// Why no tunnel can come up on this box.
    pub no_esp: Option<String>,
    /// In the order of the snapshots.
    pub snapshots: Vec<Verdict>,
}

#[derive(Default)]
pub struct Verdict {
    /// Why it can never connect.
    pub unusable: Option<String>,
    pub warnings: Vec<String>,
}

/// Fails if charon cannot be asked, as without root.
pub async fn examine(settings: &Tunnel, snapshots: &[&Snapshot]) -> Result<Findings> {
    let (program, reaper) = (charon::find(settings)?, Reaper::start()?);
    let namespace = Namespace::create().ok();
    let kernel = xfrm::try_esp(namespace.as_ref()).await;
    let start = async |esp| Examiner::start(&reaper, &program, namespace.as_ref(), esp).await;
    let (mut examiner, no_esp) = match (settings.esp, kernel) {
        (Esp::Auto | Esp::Kernel, Ok(())) => (start(EspIn::Kernel).await?, None),
        (Esp::Kernel, Err(_)) => (
            start(EspIn::Kernel).await?,
            Some("the kernel has no ESP; load esp4, or remove `tunnel.esp: kernel`"),
        ),
        (Esp::Auto | Esp::Userspace, _) => match start(EspIn::Userspace).await {
            Ok(examiner) => (examiner, None),
            Err(_) => (
                start(EspIn::Kernel).await?,
                Some(match settings.esp {
                    Esp::Auto => {
                        "there is neither kernel ESP nor userspace ESP; load esp4, or install libcharon-extra-plugins and provide /dev/net/tun"
                    }
                    Esp::Kernel | Esp::Userspace => {
                        "there is no userspace ESP; install libcharon-extra-plugins and provide /dev/net/tun"
                    }
                }),
            ),
        },
    };
    let mut verdicts = Vec::new();
    for snapshot in snapshots {
        verdicts.push(examiner.verdict(snapshot).await);
    }
    examiner.charon.stop().await;
    examiner.dir.remove();
    Ok(Findings {
        no_esp: no_esp.map(String::from),
        snapshots: verdicts.into_iter().collect::<Result<_>>()?,
    })
}

struct Examiner {
    charon: Charon,
    dir: ConfigDir,
    vici: Vici,
    log: Arc<File>,
}

impl Examiner {
    async fn start(
        reaper: &Reaper,
        program: &Path,
        namespace: Option<&Namespace>,
        esp: EspIn,
    ) -> Result<Self> {
        // At this level, charon logs each proposal in the names that it lists its algorithms by.
        let path = ["stderr", "filelog", "charon-systemd"];
        let extra = path
            .iter()
            .fold(Section::default().with("cfg", "2").with("log_level", "yes"), |inner, name| {
                Section::default().with_section(name, inner)
            });
        let profile = Profile {
            ports: (0, 0),
            table: TABLE,
            installs_routes: false,
            threads: 16,
            more_plugins: &[],
            extra,
        };
        let dir = ConfigDir::scratch(&format!("vsup-check-{}", std::process::id()), &profile, esp)?;
        let log = Arc::new(File::from(memfd_create("charon", MFdFlags::MFD_CLOEXEC)?));
        let mut launch = Launch::default();
        launch.output = Some(log.clone());
        let mut charon =
            namespace::within(namespace, || Charon::spawn(reaper, launch, program, &dir))?;
        match charon.connect().await {
            Ok(vici) => Ok(Self { charon, dir, vici, log }),
            Err(_) => {
                charon.stop().await;
                dir.remove();
                anyhow::bail!(
                    "cannot ask strongSwan what it can use: charon does not start; it needs root"
                )
            }
        }
    }

    async fn verdict(&mut self, snapshot: &Snapshot) -> Result<Verdict> {
        let mut warnings = Vec::new();
        let unusable = |why: String| Ok(Verdict { unusable: Some(why), warnings: Vec::new() });
        for (kind, proposals) in
            [(Kind::Ike, &snapshot.proposals.ike), (Kind::Esp, &snapshot.proposals.esp)]
        {
            let mut problems = Vec::new();
            for proposal in proposals {
                let about = |why| format!("the {} proposal {proposal}: {why}", kind.name());
                match self.load_proposal(kind, proposal).await? {
                    // charon then refuses the whole connection.
                    Err(why) => return unusable(about(why)),
                    Ok(names) => problems.extend(
                        self.lacking(kind, &names)
                            .await?
                            .map(|it| about(format!("the installed strongSwan lacks {it}"))),
                    ),
                }
            }
            if !problems.is_empty() && problems.len() == proposals.len() {
                return unusable(problems.join("; "));
            }
            warnings.extend(problems);
        }
        let controller = snapshot.controllers.first().context("the snapshot has no controller")?;
        self.vici.request("clear-creds", &Section::default()).await?;
        let swanctl = Swanctl::new(snapshot, controller, None, Secrets::Shown, REQID)?;
        if let Err(error) = swanctl.load(&mut self.vici).await {
            return unusable(format!("{error:#}"));
        }
        if let Credential::Certificate(certificate) = &snapshot.credential {
            let own =
                Section::default().with("type", "x509").with("data", certificate.cert.as_str());
            self.vici.request("load-cert", &own).await?;
            if !self.has_key_for(Section::default()).await? {
                return unusable(
                    "auth.key is not the key of auth.cert; give the matching one".into(),
                );
            }
            if !self.has_key_for(Section::default().with("subject", &*snapshot.id)).await? {
                let id = &snapshot.id;
                warnings.push(format!(
                    "the certificate does not bear the id {id}; most responders refuse that"
                ));
            }
        }
        Ok(Verdict { unusable: None, warnings })
    }

    /// The names of its algorithms, or what charon finds wrong with it.
    async fn load_proposal(
        &mut self,
        kind: Kind,
        proposal: &Proposal,
    ) -> Result<Result<String, String>> {
        let listed = |key| Section::default().with_list(key, [&**proposal]);
        let within = |name, inner| Section::default().with_section(name, inner);
        let connection = match kind {
            Kind::Ike => listed("proposals"),
            Kind::Esp => within("children", within("child", listed("esp_proposals"))),
        };
        self.take_log()?;
        let loaded = self.vici.request("load-conn", &within("proposal", connection)).await;
        let (log, label) = (self.take_log()?, format!("proposals = {}:", kind.name()));
        let after = |label: &str| {
            Some(log.lines().find_map(|it| it.split_once(label))?.1.trim().to_owned())
        };
        Ok(match loaded {
            Ok(_) => Ok(after(&label).unwrap_or_default()),
            Err(error) => Err(after("[CFG1]").unwrap_or(format!("{error:#}"))),
        })
    }

    /// The algorithms of a kind of which the proposal has none that charon can use.
    async fn lacking(&mut self, kind: Kind, names: &str) -> Result<Option<String>> {
        let listed = self.vici.request("get-algorithms", &Section::default()).await?;
        let known: Vec<_> =
            listed.sections().flat_map(|(_, it)| &it.0).map(|(name, _)| name.as_str()).collect();
        let without_key_size =
            |name| str::trim_end_matches(name, char::is_numeric).trim_end_matches('_');
        let is_usable = |name| known.contains(&name) || known.contains(&without_key_size(name));
        // A tunnel's first child SA has no key exchange, and the kernel has ciphers of its own.
        let checked: &[Transform] = match (kind, self.charon.record.esp) {
            (Kind::Ike, _) => {
                &[Transform::Cipher, Transform::Integrity, Transform::Prf, Transform::KeyExchange]
            }
            (Kind::Esp, EspIn::Userspace) => &[Transform::Cipher, Transform::Integrity],
            (Kind::Esp, EspIn::Kernel) => &[],
        };
        // `default` stands for several proposals, and holds only what charon has.
        let names = names.split(", ").next().unwrap_or_default().split('/');
        Ok(checked.iter().find_map(|transform| {
            let own: Vec<_> =
                names.clone().filter(|it| Transform::of(it) == Some(*transform)).collect();
            (!own.is_empty() && !own.iter().copied().any(is_usable)).then(|| own.join(" and "))
        }))
    }

    async fn has_key_for(&mut self, filter: Section) -> Result<bool> {
        let mut vici = self.charon.connect().await?;
        let listed = vici.list("list-certs", "list-cert", &filter).await?;
        Ok(listed.iter().any(|it| it.text("has_privkey") == Some("yes")))
    }

    /// charon shares the file's offset, and writes only while it answers a request.
    fn take_log(&self) -> Result<String> {
        let (mut file, mut log) = (&*self.log, Vec::new());
        file.rewind().and_then(|()| file.read_to_end(&mut log))?;
        file.rewind().and_then(|()| file.set_len(0))?;
        Ok(String::from_utf8_lossy(&log).into_owned())
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Ike,
    Esp,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Ike => "IKE",
            Self::Esp => "ESP",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transform {
    Cipher,
    Integrity,
    Prf,
    KeyExchange,
}

impl Transform {
    /// `None` for sequence numbers and for additional key exchanges.
    fn of(name: &str) -> Option<Self> {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        Some(match name {
            _ if name.is_empty() || name.starts_with("KE") || has(&["EXT_SEQ"]) => return None,
            _ if has(&["PRF_"]) => Self::Prf,
            _ if has(&["HMAC_", "XCBC", "CMAC"]) => Self::Integrity,
            _ if has(&["MODP_", "ECP_", "CURVE_", "ML_KEM", "NTRU", "NEWHOPE"]) => {
                Self::KeyExchange
            }
            _ => Self::Cipher,
        })
    }
}
