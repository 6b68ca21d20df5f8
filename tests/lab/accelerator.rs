//! How QEMU runs a guest's CPUs and clock.

use std::fs;

#[derive(Clone, Copy, PartialEq)]
pub enum Accelerator {
    Kvm,
    Tcg,
    /// Emulated with QEMU's `-icount`: each instruction advances the guest's clock by 2^`shift` ns,
    /// whatever the host's speed. While the guest is idle, it follows the host's clock.
    Icount {
        shift: u8,
    },
}

impl Accelerator {
    pub fn detect() -> Self {
        // `/dev/kvm` can exist on a virtual machine that cannot run an ordinary guest.
        let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let has_kvm = cpu_info.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
            && fs::File::options().read(true).write(true).open("/dev/kvm").is_ok();
        match std::env::var("COUNTED") {
            Ok(value) if !value.is_empty() => Self::Icount { shift: 0 },
            _ if has_kvm => Self::Kvm,
            _ => Self::Tcg,
        }
    }

    /// With the host's clock, a slow host would exceed the default timeouts of the module, the
    /// schedulers and systemd.
    pub fn detect_for_scenarios() -> Self {
        match Self::detect() {
            Self::Tcg => Self::Icount { shift: 1 },
            accelerator => accelerator,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Kvm => "with KVM",
            Self::Tcg => "without KVM",
            Self::Icount { .. } => "with QEMU icount",
        }
    }

    pub(crate) fn format_qemu_arguments(self) -> String {
        match self {
            Self::Kvm => "-accel kvm -cpu host".into(),
            Self::Tcg => "-accel tcg -cpu qemu64".into(),
            Self::Icount { shift } => format!("-accel tcg -cpu qemu64 -icount shift={shift}"),
        }
    }
}
