-- Begins, stores or abandons (ARGV[1]) a load of KEYS[1] under the lease KEYS[2], whose note is ARGV[2].
-- ARGV[3] and ARGV[4] are when the old value was written and expires, or 0 if there is none.
local key, lease, step, note = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local is_reload, is_ours, e = ARGV[3] == '0', redis.call('get', lease) == note, open(key)
local is_unchanged = is_reload and redis.call('type', key).ok == 'none'
  or e and e.timed and e.written_at == tonumber(ARGV[3]) and e.expire_at == tonumber(ARGV[4])

if step == 'begin' then
  return is_unchanged and redis.call('set', lease, note, 'nx', 'px', ARGV[5]) and 1 or 0
end
-- Deleting an absent key leaves no trace but a void lease.
local stores = step == 'store' and is_unchanged and (is_ours or not is_reload)
if is_ours then redis.call('del', lease) end
if stores then redis.call('set', key, unpack(ARGV, 5)) end
return stores and 1 or 0
