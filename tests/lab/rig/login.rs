//! A real ssh login to the branch.

use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use serde_json::{Value, json};

use super::{Host, TIMEOUT, read, sh, write};

/// The arguments with which ssh uses the key of [`operator_login`].
pub const OPERATOR: &str = "-F none -i /run/lab/operator -o BatchMode=yes";

/// Makes the operator's key, and returns the line that lets it in.
pub fn operator_login() -> String {
    sh("ssh-keygen -q -t ed25519 -N '' -C noc -f /run/lab/operator");
    format!("login: {{keys: ['{}']}}\n", read("operator.pub").trim())
}

/// Gives the lab a copy of `/etc` that a test may damage.
pub fn own_etc() {
    sh("cp -a /etc /run/lab/etc; mount --bind /run/lab/etc /etc");
}

/// Sends `request` to the channel between controllers at `address`, with a signature that no key
/// made. Returns all that comes back.
#[track_caller]
pub fn unsigned_request(from: &Host, address: &str, request: Value) -> Value {
    let signed = json!({"message": request.to_string(), "signatures": ["00".repeat(32)]});
    write("request", format!("{signed}\n"));
    let call = format!(
        "socat -t 20 - OPENSSL:{address}:8423,verify=0,shut-none </run/lab/request || true"
    );
    from.sh(&call).parse().unwrap()
}

pub struct Login {
    ssh: Child,
    echoes: Receiver<String>,
}

impl Login {
    /// Gives the lab its own `/etc/ssh`, for `/usr/sbin/sshd` to start from.
    pub fn prepare_server() {
        sh("mount -t tmpfs -o mode=755 ssh /etc/ssh; cd /etc/ssh; mkdir -p /run/sshd
            ssh-keygen -q -t ed25519 -N '' -f ssh_host_ed25519_key
            ssh-keygen -q -t ed25519 -N '' -f operator
            printf '%s\\n' 'AuthorizedKeysFile /etc/ssh/operator.pub' 'HostKey /etc/ssh/ssh_host_ed25519_key' \
                'ForceCommand cat' 'UsePAM yes' >sshd_config
            mount -t tmpfs pam /etc/pam.d; mount -t tmpfs log /var/log
            printf '%s required pam_permit.so\\n' auth account session >/etc/pam.d/sshd");
    }

    #[track_caller]
    pub fn open(from: &Host, address: IpAddr) -> Self {
        let options = "-F /dev/null -i /etc/ssh/operator -T -o BatchMode=yes -o LogLevel=error \
                       -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        let mut ssh = from.command("ssh");
        ssh.args(options.split(' ')).arg(format!("root@{address}"));
        Self::of(&mut ssh)
    }

    /// `ssh` must run `cat`.
    #[track_caller]
    pub fn of(ssh: &mut Command) -> Self {
        let mut ssh = ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(ssh.stdout.take().unwrap()).lines();
        let (sender, echoes) = mpsc::channel();
        std::thread::spawn(move || {
            lines.map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut login = Self { ssh, echoes };
        login.assert_alive();
        login
    }

    #[track_caller]
    pub fn until_ended(&mut self) {
        super::until("the login to end", || self.ssh.try_wait().unwrap().is_some());
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        let word = fastrand::u64(..).to_string();
        writeln!(self.ssh.stdin.as_ref().unwrap(), "{word}").unwrap();
        assert_eq!(self.echoes.recv_timeout(TIMEOUT), Ok(word));
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        let _ = self.ssh.kill();
        let _ = self.ssh.wait();
    }
}
