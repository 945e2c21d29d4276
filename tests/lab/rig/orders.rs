//! Short ways in and out of maintenance, for stories that are about the tunnel.

use super::Branch;

impl Branch {
    #[track_caller]
    pub fn in_maintenance(snapshot: &str) -> Self {
        let branch = Self::with_snapshot(Self::APP, snapshot);
        branch.running("app");
        branch.vsup("maintenance enter").succeeded();
        branch
    }

    #[track_caller]
    pub fn leave_maintenance(&self) {
        self.vsup("maintenance leave").succeeded();
        self.recovered();
    }

    /// Runs a drill, and returns its report once the drill's tunnel is closed.
    #[track_caller]
    pub fn drill(&self) -> serde_json::Value {
        let report = self.json("drill");
        self.recovered();
        report
    }

    #[track_caller]
    pub fn charon_pid(&self) -> i32 {
        self.json("tunnel")["charon_pid"].as_i64().unwrap() as i32
    }
}
