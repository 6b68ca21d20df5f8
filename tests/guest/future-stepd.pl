#!/usr/bin/perl
# A stub of the extern slurmstepd of an unreleased Slurm, which supports only the oldest requests.
# Usage: future-stepd.pl SOCKET UID STEP_CGROUP
use strict;
use IO::Socket::UNIX;

my ($path, $owner, $step) = @ARGV;
sub move { open my $procs, ">", "$step/$_[0]/cgroup.procs" or die; print $procs $_[1]; 0 }
move "slurm", $$;
my $listener = IO::Socket::UNIX->new(Local => $path, Listen => 9) or die;
while (my $client = $listener->accept) {
    next if fork;
    my $number = sub { read $client, my $bytes, 4 or exit; unpack "i", $bytes };
    my %replies = (5 => sub { 2 }, 20 => sub { $owner }, 22 => sub { move "user/task_0", &$number });
    &$number;
    print $client pack "i", 99 << 8;
    print $client pack "i", ($replies{&$number} or exit)->() while 1;
}
