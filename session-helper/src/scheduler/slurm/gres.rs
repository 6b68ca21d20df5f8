//! The GPUs that gres.conf gives this node, and the variables that Slurm sets for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nrao_protocol::message::VISIBLE_GPU_VARIABLES;

use super::config_file::ConfigFile;
use super::gpu_allocation::GpuAllocation;
use super::hostlist::{expand_hostlist, has_host};
use crate::model::DeviceSet;
use crate::scheduler::SchedulerError;
use crate::system::devices::read_device_id;

const CUDA_VARIABLE: &str = VISIBLE_GPU_VARIABLES[0];
/// For each of `VISIBLE_GPU_VARIABLES`, its entry in `Flags` and the `AutoDetect` values that
/// imply it.
const VENDORS: [(&str, &[&str]); 4] = [
    ("nvidia_gpu_env", &["nvml", "nvidia"]),
    ("amd_gpu_env", &["rsmi", "amd"]),
    ("opencl_env", &[]),
    ("intel_gpu_env", &["oneapi"]),
];

type Line = BTreeMap<String, String>;
type Variables = Vec<(String, String)>;

#[derive(Debug, Default, PartialEq)]
pub struct NodeGpus {
    /// The device files of each GPU. A MIG instance has several.
    pub devices: Vec<DeviceSet>,
    /// `devices` are then only the node's GPU files, which may not be Slurm's GPUs one for one.
    pub is_detected: bool,
    pub has_mps: bool,
    variable_names: Vec<&'static str>,
    /// Slurm then names a MIG instance by its UUID.
    uses_nvml: bool,
}

impl NodeGpus {
    /// `gpu_files` stand for the GPUs that `AutoDetect` finds. Can block on NFS.
    pub fn read(
        path: &Path,
        node_name: &str,
        gpu_files: &[PathBuf],
        may_be_dynamic: bool,
    ) -> Result<Self, SchedulerError> {
        let mut lines =
            if path.try_exists()? { ConfigFile::read(path)?.gres_lines } else { Vec::new() };
        lines.retain(|line| line.get("nodename").is_none_or(|list| has_host(list, node_name)));
        Ok(Self::from_lines(&lines, gpu_files, may_be_dynamic))
    }

    fn from_lines(lines: &[Line], gpu_files: &[PathBuf], may_be_dynamic: bool) -> Self {
        let get_value = |line: &Line, key: &str| line.get(key).map_or_default(|v| v.to_lowercase());
        let gpu_lines = || lines.iter().filter(|line| get_value(line, "name") == "gpu");
        // A line for this node overrides the global setting.
        let detection = lines.iter().filter(|line| line.contains_key("autodetect"));
        let detection = detection.max_by_key(|line| line.contains_key("nodename"));
        // From Slurm 26.05, a dynamic node detects its GPUs unless gres.conf says otherwise.
        let default = if may_be_dynamic && gpu_lines().next().is_none() { "full" } else { "off" };
        let mut detection = detection.map_or(default.into(), |line| get_value(line, "autodetect"));
        if detection == "full" {
            detection = select_detection_method(gpu_files).into();
        }

        let mut devices = Vec::new();
        for line in gpu_lines() {
            let list_devices = |key: &str| {
                let files = line.get(key).map_or_default(|list| expand_hostlist(list));
                files.into_iter().filter_map(|file| read_device_id(file.as_ref()))
            };
            devices.extend(list_devices("file").map(|device| [device].into()));
            devices.push(list_devices("multiplefiles").collect::<DeviceSet>());
        }
        devices.retain(|files| !files.is_empty());
        let is_detected = devices.is_empty() && detection != "off";
        if is_detected {
            let detected = gpu_files.iter().filter_map(|file| read_device_id(file));
            devices.extend(detected.map(|device| [device].into()));
        }

        let flags: String = gpu_lines().map(|line| get_value(line, "flags")).collect();
        let has_flag = flags.contains("no_gpu_env") || VENDORS.iter().any(|v| flags.contains(v.0));
        let has_vendor = VENDORS.iter().any(|vendor| vendor.1.contains(&detection.as_str()));
        let vendors =
            VENDORS.iter().zip(VISIBLE_GPU_VARIABLES).filter(
                |((flag, methods), _)| match has_flag {
                    true => flags.contains(flag),
                    false => !has_vendor || methods.contains(&detection.as_str()),
                },
            );
        Self {
            devices,
            is_detected,
            has_mps: lines.iter().any(|line| get_value(line, "name") == "mps"),
            variable_names: vendors.map(|(_, name)| name).collect(),
            uses_nvml: detection == "nvml",
        }
    }

    pub fn count_allowed(&self, denied: &DeviceSet) -> u32 {
        self.devices.iter().map(|files| u32::from(files.is_disjoint(denied))).sum()
    }

    /// With the node's indices, for a job that can open every GPU.
    pub fn format_node_variables(
        &self,
        allocation: &GpuAllocation,
    ) -> Result<Variables, SchedulerError> {
        if self.uses_nvml && allocation.has_mig_type {
            let message = "the UUIDs of its MIG instances are unknown: set ConstrainDevices=yes";
            return Err(SchedulerError::Other(message.into()));
        }
        Ok(self.format_variables(allocation.indices.iter().copied(), allocation.mps_percent))
    }

    /// A job without a GPU gets no variable.
    pub fn format_variables(
        &self,
        indices: impl Iterator<Item = u32>,
        mps_percent: Option<u64>,
    ) -> Variables {
        let indices: Vec<_> = indices.map(|index| index.to_string()).collect();
        if indices.is_empty() {
            return Vec::new();
        }
        let names = if mps_percent.is_some() { &[CUDA_VARIABLE] } else { &self.variable_names[..] };
        let lists = names.iter().map(|&name| (name, indices.join(",")));
        let share = mps_percent.map(|p| ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", p.to_string()));
        let variables =
            lists.chain(share).chain([("SLURM_GPUS_ON_NODE", indices.len().to_string())]);
        variables.map(|(name, value)| (name.into(), value)).collect()
    }
}

/// The method that `AutoDetect=full` finds the GPUs with.
fn select_detection_method(gpu_files: &[PathBuf]) -> &'static str {
    match gpu_files.first() {
        Some(file) if file.to_string_lossy().starts_with("/dev/nvidia") => "nvml",
        Some(_) if Path::new("/dev/kfd").exists() => "rsmi",
        _ => "oneapi",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::DeviceId;

    fn read_gpus(text: &str) -> NodeGpus {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        NodeGpus::read(file.path(), "n2", &["/dev/full".into()], false).unwrap()
    }

    #[test]
    fn full_detection_selects_one_vendor_and_is_the_default_of_a_dynamic_node() {
        let line = Line::from([("autodetect".into(), "Full".into())]);
        let gpus = NodeGpus::from_lines(&[line], &["/dev/nvidia0".into()], false);
        assert_eq!((gpus.variable_names, gpus.uses_nvml), (vec![CUDA_VARIABLE], true));
        let count_gpus = |may_be_dynamic| {
            let gpus =
                NodeGpus::read("/missing".as_ref(), "n2", &["/dev/full".into()], may_be_dynamic);
            gpus.unwrap().devices.len()
        };
        assert_eq!([false, true].map(count_gpus), [0, 1]);
    }

    #[test]
    fn flags_override_the_detected_vendor() {
        let [cuda, rocr, opencl, oneapi] = VISIBLE_GPU_VARIABLES;
        for (text, expected) in [
            ("Name=gpu File=/dev/null", &VISIBLE_GPU_VARIABLES[..]),
            (
                "name=GPU file=/dev/null FLAGS=AMD_GPU_ENV,opencl_env # nvidia_gpu_env\r\n",
                &[rocr, opencl],
            ),
            ("Name=gpu File=/dev/null Flags=no_gpu_env", &[]),
            ("AutoDetect=rsmi\nName=gpu File=/dev/null Flags=env_uuid", &[rocr]),
            ("AutoDetect=rsmi\nName=gpu File=/dev/null Flags=nvidia_gpu_env", &[cuda]),
            (
                "NodeName=n[1-2] AutoDetect=oneapi\nAutoDetect=nvml\nNodeName=n3 AutoDetect=off",
                &[oneapi],
            ),
        ] {
            assert_eq!(read_gpus(text).variable_names, expected, "{text}");
        }
    }

    #[test]
    fn gpu_counts_only_if_all_its_files_are_allowed() {
        let (null, zero, full) = (DeviceId(1, 3), DeviceId(1, 5), DeviceId(1, 7));
        let gpus = read_gpus(
            "Name=gpu MultipleFiles=/dev/null,/dev/zero\nName=gpu MultipleFiles=/dev/null,/dev/full",
        );
        let count = |denied| gpus.count_allowed(&[denied].into());
        assert_eq!([null, zero, full].map(count), [0, 1, 1]);
        assert_eq!(read_gpus("AutoDetect=nvml").devices, [[full].into()]);
        let other_node = "NodeName=n1 Name=gpu File=/dev/null\nName=nic File=/dev/null";
        assert_eq!(read_gpus(other_node).devices, []);
    }

    #[test]
    fn no_variable_is_empty_and_no_index_stands_for_a_mig_instance() {
        let gpus = read_gpus("AutoDetect=nvml");
        let format = |indices: &[u32], mps_percent, has_mig_type| {
            let indices = indices.iter().copied().collect();
            let allocation = GpuAllocation { indices, mps_percent, has_mig_type };
            let variables = gpus.format_node_variables(&allocation).ok()?;
            Some(
                variables
                    .iter()
                    .map(|(name, value)| format!("{name}={value} "))
                    .collect::<String>(),
            )
        };
        assert_eq!(format(&[], None, false).unwrap(), "");
        assert_eq!(
            format(&[1], Some(30), false).unwrap(),
            "CUDA_VISIBLE_DEVICES=1 CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=30 SLURM_GPUS_ON_NODE=1 "
        );
        assert_eq!(format(&[1], None, true), None);
    }
}
