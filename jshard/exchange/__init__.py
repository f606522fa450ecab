"""The building blocks that move rows between devices. Rules and kernels are made of these.

- `local` runs a function on each device's block, and `scope` has what one program's blocks share.
- `convert` changes an array from any layout to any other, by way of the next three.
- `window` and `delivery` move ranges of rows that are known while tracing, such as halos.
- `regroup` splits a whole dim, all-gathers one, or moves mesh axes to another by all-to-all.
- `reorder` and `ragged` move rows whose places are interleaved, or known only at run time.
- `ring` passes blocks from each shard to the next, and `reduce` combines them.
- `route` and `demand` fetch the rows that indices name, from tables or by asking their owners.
- `routing` is ``jshard.route``, and `route_tables` works out its tables on the host.
- `bits` lets every dtype travel exactly, and `rebind` runs a padded program under further axes.
- `sort`, `fourier` and `tsqr` are the algorithms that mix all the rows of a sharded dim.
"""
