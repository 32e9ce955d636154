//! Each fault: how it is injected, how it is healed, and how we know that it landed.

use std::fmt;
use std::time::Duration;

use rustix::process::Signal;
use watchd_proto::faults::{Side, Step};

use super::child;
use super::damage::files::{Damage, start_damaged};
use super::network::{Cut, Party};
use super::source::SourceFault;
use super::testbed::Testbed;
use crate::history::Injected;
use crate::history::damage::DamagedStart;
use crate::injector::{CRASH_POINT_MARKER, Order, Skew};
use crate::proxy::Impairment;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    /// A kill, and an empty disk to come back to.
    Wipe,
    /// A kill, and a damaged file to come back to.
    Damage(Damage),
    /// SIGTERM.
    Drain,
    Pause,
    /// It kills itself when it next gets there. To get to a release, it is sent SIGTERM.
    CrashAt(Side, Step),
    /// It stops itself when it next gets there.
    PauseAt(Side, Step),
    Clocks(Skew),
    Partition(Cut),
    Delay(Cut, Duration),
    /// The slow watcher stops reading.
    Stall,
    Source(SourceFault),
}

/// A fault in force.
pub struct Active {
    victim: Party,
    fault: Fault,
    began: Duration,
    landed: bool,
    hits_before: Option<usize>,
}

impl Fault {
    pub fn ends_process(self) -> bool {
        matches!(
            self,
            Fault::Kill | Fault::Wipe | Fault::Damage(_) | Fault::Drain | Fault::CrashAt(..)
        )
    }

    /// For a fault that waits to be met: a count that rises when it is.
    fn hits(self, bed: &mut Testbed, victim: Party) -> Option<usize> {
        match self {
            Fault::Partition(cut) | Fault::Delay(cut, _) => {
                Some(bed.network.hindered_bytes(victim, cut))
            }
            Fault::CrashAt(..) | Fault::PauseAt(..) => {
                Some(bed.process(victim).ok()?.log().matches(CRASH_POINT_MARKER).count())
            }
            Fault::Stall => Some(bed.stall.waits()),
            _ => None,
        }
    }

    pub async fn inject(self, bed: &mut Testbed, victim: Party) -> anyhow::Result<Active> {
        let began = bed.stopwatch.now();
        let hits_before = self.hits(bed, victim);
        let mut active = Active { victim, fault: self, began, landed: false, hits_before };
        bed.log(&active);
        match self {
            Fault::Kill | Fault::Wipe | Fault::Damage(_) => {
                let process = bed.process(victim)?;
                let was_up = process.is_up().await;
                process.kill();
                active.landed = was_up && !process.is_up().await;
                match self {
                    Fault::Wipe => std::fs::remove_dir_all(&process.data_dir)?,
                    Fault::Damage(damage) => active.landed &= damage.apply(process)?,
                    _ => {}
                }
            }
            Fault::Drain => active.landed = bed.process(victim)?.terminate().await?.success(),
            Fault::Pause => bed.process(victim)?.signal(Signal::STOP)?,
            Fault::CrashAt(side, step) => {
                bed.crash_armed.push(victim.to_string());
                child::command(bed.process(victim)?, Order::Arm(side, step)).await?;
                if step == Step::Release {
                    bed.process(victim)?.signal(Signal::TERM)?;
                }
            }
            Fault::PauseAt(side, step) => {
                child::command(bed.process(victim)?, Order::ArmPause(side, step)).await?;
            }
            Fault::Clocks(skew) => {
                active.landed = child::command(bed.process(victim)?, Order::Clocks(skew)).await?
            }
            Fault::Partition(cut) => bed.network.impair(victim, cut, Impairment::Block),
            Fault::Delay(cut, delay) => bed.network.impair(victim, cut, Impairment::Delay(delay)),
            Fault::Stall => bed.stall.set(true),
            Fault::Source(source_fault) => active.landed = bed.source.inject(source_fault).await?,
        }
        Ok(active)
    }
}

impl Active {
    /// Whether it can be healed without having been in vain: a cut must have met some traffic.
    pub fn was_hit(&self, bed: &mut Testbed) -> bool {
        self.hits_before.is_none() || self.fault.hits(bed, self.victim) > self.hits_before
    }

    pub async fn heal(mut self, bed: &mut Testbed) -> anyhow::Result<Injected> {
        let victim = self.victim;
        self.landed |= self.hits_before.is_some() && self.was_hit(bed);
        match self.fault {
            Fault::Kill | Fault::Wipe | Fault::Drain => bed.process(victim)?.start()?,
            Fault::Damage(_) if !self.landed => bed.process(victim)?.start()?,
            Fault::Damage(damage) => {
                let outcome = start_damaged(bed.process(victim)?).await?;
                bed.log(format_args!("{victim}: {outcome:?}"));
                bed.damaged_starts.push(DamagedStart {
                    member: victim.to_string(),
                    damage: damage.to_string(),
                    at: bed.stopwatch.now(),
                    outcome,
                });
            }
            Fault::Pause => {
                self.landed = bed.process(victim)?.is_paused();
                bed.process(victim)?.signal(Signal::CONT)?;
            }
            Fault::CrashAt(..) => {
                bed.crash_armed.retain(|name| *name != victim.to_string());
                // An end anywhere else is left for the nemesis to find.
                if !child::command(bed.process(victim)?, Order::Disarm).await? && self.was_hit(bed)
                {
                    bed.process(victim)?.kill();
                    bed.process(victim)?.start()?;
                }
            }
            Fault::PauseAt(..) => {
                bed.process(victim)?.signal(Signal::CONT)?;
                child::command(bed.process(victim)?, Order::Disarm).await?;
            }
            Fault::Clocks(_) => {
                _ = child::command(bed.process(victim)?, Order::Clocks(Skew::NONE)).await?
            }
            Fault::Partition(cut) | Fault::Delay(cut, _) => {
                bed.network.impair(victim, cut, Impairment::None)
            }
            Fault::Stall => bed.stall.set(false),
            Fault::Source(_) => {}
        }
        let during = self.began..bed.stopwatch.now();
        Ok(Injected {
            what: self.to_string(),
            victim: victim.to_string(),
            during,
            landed: self.landed,
        })
    }
}

impl fmt::Display for Active {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let victim = self.victim;
        match self.fault {
            Fault::Kill => write!(f, "kill {victim}"),
            Fault::Wipe => write!(f, "wipe {victim}"),
            Fault::Damage(damage) => write!(f, "kill {victim}, and leave {damage}"),
            Fault::Drain => write!(f, "drain {victim}"),
            Fault::Pause => write!(f, "pause {victim}"),
            Fault::CrashAt(side, step) => {
                write!(f, "crash {victim} {}", format!("{side:?} {step:?}").to_lowercase())
            }
            Fault::PauseAt(side, step) => {
                write!(f, "pause {victim} {}", format!("{side:?} {step:?}").to_lowercase())
            }
            Fault::Clocks(Skew { wall_seconds, rate, leap }) => {
                write!(
                    f,
                    "skew {victim}: time of day {wall_seconds:+} s, lease clock x{rate} +{leap:.1?}"
                )
            }
            Fault::Partition(cut) => write!(f, "cut {victim} {cut}"),
            Fault::Delay(cut, delay) => write!(f, "delay {victim} {cut} by {delay:?}"),
            Fault::Stall => write!(f, "stall {victim}"),
            Fault::Source(source_fault) => source_fault.fmt(f),
        }
    }
}
