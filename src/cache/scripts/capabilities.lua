-- What the caller may do to the key ARGV[1] and its lease ARGV[2]: 0 too little, else 1 to run the
-- other scripts, plus 2 to write the lease, plus 4 for SETEX. Nil if this key is no guide to its others.
local key, may = ARGV[1], redis.acl_check_cmd
if not may('set', key, '1', 'get') then return end
for _, command in ipairs({
  { 'time' }, { 'type', key }, { 'get', key }, { 'strlen', key }, { 'pttl', key }, { 'del', key },
  { 'getrange', key, '0', '1' }, { 'setrange', key, '0', '1' }, { 'psetex', key, '1', '1' },
  { 'pexpire', key, '1' }, { 'pexpireat', key, '1' },
}) do
  if not may(unpack(command)) then return 0 end
end
return 1 + (may('set', ARGV[2], '1') and 2 or 0) + (may('setex', key, '1', '1') and 4 or 0)
