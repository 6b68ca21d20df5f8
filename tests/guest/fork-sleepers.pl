#!/usr/bin/perl
# Forks until there are COUNT sleeping processes named "sleeper". Usage: fork-sleepers.pl COUNT
use strict;

$0 = "sleeper";
for (2 .. $ARGV[0]) {
    my $pid = fork // die "fork: $!";
    last if $pid == 0;
}
sleep;
