//! `Entities`, in the simulator.

mod guarantees;
mod memory;
mod model;

use std::time::Duration;

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
