PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
SBINDIR ?= $(PREFIX)/sbin
DATADIR ?= $(PREFIX)/share
ZSHDIR ?= $(DATADIR)/zsh/site-functions
DOCDIR ?= $(DATADIR)/doc/pam-nrao-job
# systemd and libpam search fixed directories, whatever the prefix.
UNITDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),$(PREFIX)/lib,/etc)/systemd/system
PAMDIR ?= $(firstword $(realpath $(dir $(wildcard \
	/usr/lib64/security/pam_permit.so /lib/$(shell uname -m)-*/security/pam_permit.so \
	/lib/*/security/pam_permit.so /lib/security/pam_permit.so))))

# Where `install` takes the programs from.
BUILT ?= target/release
SOURCES := Cargo.toml Cargo.lock \
	$(shell find cli command config packaging/polkit packaging/*.toml pam_nrao_job protocol session-helper -type f)
# scripts/need.sh may just have installed Rust.
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin
export NRAO_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pam_nrao_job

.PHONY: all install deb rpm lint check test soak compare demo bench

all: target/release/nrao-job

target/release/nrao-job: $(SOURCES)
	cargo build --release --locked \
		--package nrao-job --package nrao-session-helper --package pam_nrao_job
	touch $@

install: $(BUILT)/nrao-job
	@test -n "$(PAMDIR)" || { echo "No PAM module directory was found: set PAMDIR." >&2; exit 1; }
	install -D -m 755 -t "$(DESTDIR)$(BINDIR)" $(BUILT)/nrao-job
	install -D -m 755 -t "$(DESTDIR)$(SBINDIR)" $(BUILT)/nrao-session-helper
	install -D -m 644 $(BUILT)/libpam_nrao_job.so "$(DESTDIR)$(PAMDIR)/pam_nrao_job.so"
	install -d "$(DESTDIR)/var/lib/nrao-job"
	install -D -m 644 -t "$(DESTDIR)/etc/pam.d" pam.d/nrao-job-hold
	install -D -m 644 -t "$(DESTDIR)$(UNITDIR)" packaging/systemd/*.socket
	sed 's|@SBINDIR@|$(SBINDIR)|' packaging/systemd/nrao-session-helper.service.in \
		| install -m 644 /dev/stdin "$(DESTDIR)$(UNITDIR)/nrao-session-helper.service"
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/selinux/packages" selinux/nrao_job.cil
	install -D -m 644 -t "$(DESTDIR)$(DOCDIR)" docs/*.md
	cp -r --no-preserve=mode -T pam.d "$(DESTDIR)$(DOCDIR)/pam.d"
	install -D -m 644 -t "$(DESTDIR)$(DOCDIR)/examples" packaging/*.toml packaging/examples/*.conf
	install -m 755 -t "$(DESTDIR)$(DOCDIR)/examples" packaging/examples/*.sh
	sed -e '/@EXAMPLE@/{r packaging/pam_nrao_job.toml' -e 'd}' packaging/man/*.5.in \
		| install -D -m 644 /dev/stdin "$(DESTDIR)$(DATADIR)/man/man5/pam_nrao_job.toml.5"
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/man/man8" packaging/man/*.8
	set -e; generated=$$(mktemp -d); trap 'rm -r $$generated' EXIT; \
	$(BUILT)/nrao-job generate $$generated; \
	data="$(DESTDIR)$(DATADIR)"; \
	install -D -m 644 -t "$$data/man/man1" $$generated/*.1; \
	install -D -m 644 $$generated/nrao-job.bash "$$data/bash-completion/completions/nrao-job"; \
	install -D -m 644 -t "$$data/fish/vendor_completions.d" $$generated/nrao-job.fish; \
	install -D -m 644 -t "$(DESTDIR)$(ZSHDIR)" $$generated/_nrao-job

deb:
	@scripts/need.sh build
	@packaging/build-deb.sh

rpm:
	@scripts/need.sh build rpm
	@packaging/build-rpm.sh

lint:
	@scripts/need.sh build lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings
	gcc -Wall -Werror -fsyntax-only tests/bench/pam_minimal.c
	shellcheck .ci/run packaging/debian/p* $$(find packaging scripts tests vagrant -name '*.sh')
	cd vagrant && VAGRANT_CHECKPOINT_DISABLE=1 VAGRANT_DOTFILE_PATH=../target/vagrant \
		vagrant validate --ignore-provider

# Everything that needs no guest and no package.
check: lint
	cargo test --locked
	cargo test --locked --package lab --lib

# ONLY=word,word runs the scenarios whose names contain one of the words.
test: check deb rpm
	@scripts/need.sh lab
	cargo test --locked --package lab --test binaries
	cargo test --locked --package lab --test node -- $(ONLY)

soak: deb rpm
	@scripts/need.sh lab
	@tests/lab/build-old-package.sh >/dev/null
	SOAK=1 cargo test --locked --package lab --test node -- $(ONLY)

compare: deb rpm
	@scripts/need.sh lab
	COMPARE=1 cargo test --locked --package lab --test node

# KEEP=1 leaves the node running.
demo: deb rpm
	@scripts/need.sh lab
	@cargo run --quiet --locked --package lab --bin demo

bench: deb rpm
	@scripts/need.sh lab
	@cargo run --quiet --locked --package lab --bin bench -- $(ONLY)
