//! A task's CPU and memory, in Nomad's units.

use std::time::{Duration, Instant, SystemTime};

use futures_util::stream::{self, Stream};

use crate::sandbox::Usage;
use crate::task::Task;
use crate::time::{Moment, sleep_until};
use crate::wire::driver::{
    CpuUsage, MemoryUsage, TaskResourceUsage, TaskStats, TaskStatsResponse, cpu_usage, memory_usage,
};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);

pub fn stream(task: Task, interval: Duration, mhz_per_core: f64) -> impl Stream<Item = TaskStatsResponse> {
    let sampler = Sampler { task, interval: interval.max(SHORTEST_INTERVAL), mhz_per_core, previous: None };
    stream::unfold(sampler, async |mut sampler| {
        Some((TaskStatsResponse { stats: Some(sampler.next().await) }, sampler))
    })
}

struct Sampler {
    task: Task,
    interval: Duration,
    mhz_per_core: f64,
    previous: Option<(Instant, Usage)>,
}

impl Sampler {
    /// A sample that cannot be read is left out, and not sent as zero.
    async fn next(&mut self) -> TaskStats {
        if self.previous.is_some() {
            // All tasks keep one beat, so their samples take one waking and leave in one write.
            sleep_until((Moment::now() + self.interval * 3 / 2).rounded_down(self.interval)).await;
        }
        let usage = loop {
            match self.task.usage().await {
                Some(usage) => break usage,
                None => tokio::time::sleep(self.interval).await,
            }
        };
        let now = Instant::now();
        let cpu = match self.previous.replace((now, usage)) {
            Some((then, before)) => cpu(&before, &usage, now - then, self.mhz_per_core),
            None => CpuUsage::default(),
        };
        let agg_resource_usage = Some(TaskResourceUsage { cpu: Some(cpu), memory: Some(memory(&usage)) });
        TaskStats { timestamp: Some(SystemTime::now().into()), agg_resource_usage }
    }
}

fn cpu(before: &Usage, now: &Usage, elapsed: Duration, mhz_per_core: f64) -> CpuUsage {
    use cpu_usage::Fields::*;
    let percent = |part: fn(&Usage) -> Duration| {
        100.0 * part(now).saturating_sub(part(before)).div_duration_f64(elapsed)
    };
    let (user_mode, system_mode) = (percent(|usage| usage.user), percent(|usage| usage.system));
    let percent = user_mode + system_mode;
    let measured_fields = [SystemMode, UserMode, TotalTicks, Percent].map(Into::into).into();
    CpuUsage { system_mode, user_mode, percent, total_ticks: percent / 100.0 * mhz_per_core, measured_fields }
}

fn memory(usage: &Usage) -> MemoryUsage {
    use memory_usage::Fields;
    let measured = if usage.cache_and_total.is_some() {
        &[Fields::Rss, Fields::Cache, Fields::Usage][..]
    } else {
        &[Fields::Rss]
    };
    let (cache, total) = usage.cache_and_total.unwrap_or_default();
    MemoryUsage {
        rss: usage.rss,
        cache,
        usage: total,
        measured_fields: measured.iter().map(|field| *field as i32).collect(),
    }
}
